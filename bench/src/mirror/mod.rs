//! te-overlap with modelled peers: one rank has the whole GPU, and its peers mirror it.
//!
//! A worker preloads it as `libte_overlap_mirror.so`, with the real shim, planners and executor. Each
//! signal comes back as the one that a peer at the same pace would send, and each copy to or from a
//! peer goes over the worker's modelled link. The results of calls are meaningless.

mod device;
mod exports;
mod hooks;
mod link;
