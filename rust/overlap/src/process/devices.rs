//! What the process keeps for each CUDA context.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use te_overlap_device::{
    Device, DeviceKind, Result, Stream, current_context, lock, open_device, open_host,
};
use te_overlap_fused::WholeGemm;
use te_overlap_gemm::CublasLtRunner;

use super::calls::{Graph, Replays};
use crate::Settings;

/// Enough for a margin, and for NCCL to be left its share.
const SMS_OF_HOST_AS_GPU: usize = 64;

/// They are kept, as opening one loads its kernels. A context that has been reset has a new number.
static CUDA_DEVICES: Mutex<BTreeMap<usize, CurrentDevice>> = Mutex::new(BTreeMap::new());

/// The device on which the calling thread's tensors are.
#[derive(Clone)]
pub struct CurrentDevice {
    /// The device itself.
    pub device: Arc<dyn Device>,
    /// For the GEMMs of a linear layer that run whole. The host has none.
    pub whole_gemm: Option<&'static WholeGemm>,
    /// The number of its CUDA context; 0 on the host.
    pub(super) context: usize,
    /// Callers in other languages cannot capture on the host.
    replays: Option<&'static Replays>,
    cublaslt: Arc<OnceLock<&'static CublasLtRunner>>,
}

impl CurrentDevice {
    /// The device that the environment asks for. It never falls back to the host: TE's tensors are
    /// on a GPU unless the user says otherwise.
    pub fn open() -> Result<Self> {
        Self::of_kind(Settings::device_from_env()?.unwrap_or(DeviceKind::Cuda))
    }

    /// The host device, or the thread's current CUDA context.
    pub fn of_kind(kind: DeviceKind) -> Result<Self> {
        if kind == DeviceKind::Host {
            // A bad variable is reported later, when the other ranks can be told of it.
            let device = match Settings::from_env().is_ok_and(|settings| settings.host_as_gpu) {
                true => open_host(SMS_OF_HOST_AS_GPU),
                false => open_device(Some(DeviceKind::Host), 0)?,
            };
            return Ok(Self {
                device,
                whole_gemm: None,
                context: 0,
                replays: None,
                cublaslt: Arc::default(),
            });
        }
        let mut devices = lock(&CUDA_DEVICES);
        if let Some(known) = devices.get(&current_context()?) {
            return Ok(known.clone());
        }
        let device = open_device(Some(DeviceKind::Cuda), 0)?;
        // A thread that had no context has one now, and it may be a known one.
        let context = current_context()?;
        let uncounted = |why: &_| log::info!("a captured call will count once: {why}");
        let unused = |why: &_| log::info!("a library will run all whole GEMMs: {why}");
        let opened = || Self {
            whole_gemm: (WholeGemm::new(&device).inspect_err(unused).ok())
                .map(|it| &*Box::leak(Box::new(it))),
            replays: Replays::leak(&*device).inspect_err(uncounted).ok(),
            cublaslt: Arc::default(),
            device,
            context,
        };
        Ok(devices.entry(context).or_insert_with(opened).clone())
    }

    /// cuBLASLt in its CUDA context, which must be the thread's. If the process has no such library, it
    /// loads the first of `files`.
    pub fn cublaslt(&self, files: &[&str]) -> Result<&'static CublasLtRunner> {
        if let Some(known) = self.cublaslt.get() {
            return Ok(known);
        }
        let new = CublasLtRunner::new(files).inspect_err(|why| log::info!("no cuBLASLt: {why}"))?;
        Ok(self.cublaslt.get_or_init(|| Box::leak(Box::new(new))))
    }

    /// The thread's CUDA device, if that has been opened. Opening one would spoil a capture.
    pub(super) fn if_open() -> Option<Self> {
        let devices = lock(&CUDA_DEVICES);
        // With none, the process may have no driver to ask.
        devices.first_key_value()?;
        devices.get(&current_context().ok()?).cloned()
    }

    /// What counts the replays of a call on `stream`, if that is part of a `capture`.
    pub(super) fn graph(&self, capture: Option<u64>, stream: Stream) -> Result<Option<Graph>> {
        match self.replays.zip(capture) {
            Some((replays, capture)) => replays.of(&*self.device, capture, stream),
            None => Ok(None),
        }
    }
}
