//! The modelled link: one rank has the whole GPU, and this module stands in for its peers.
//!
//! A worker preloads it as `libte_overlap_mirror.so`, with the real shim, planners and executor. Each
//! signal comes back as the one that a peer at the same pace would send, and each copy to or from a
//! peer takes the link's time on a real copy engine. The results of calls are meaningless.

mod device;
mod exports;
mod hooks;
mod pace;
