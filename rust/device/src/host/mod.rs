//! The host device: memory is `memfd` regions, streams are threads and waits sleep on futexes.

mod address_range;
mod capture;
mod device;
mod event;
pub mod futex;
mod graph;
mod multicast;
mod stream;
mod worker;

pub(crate) use device::HostDevice;
