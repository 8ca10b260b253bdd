//! Makes a GEMM's operand from a tensor in 16 bits: through the prologue, and into FP8.

use std::ops::Range;

use te_overlap::engine::Engine;
use te_overlap_device::{Address, DType, Result, ScaleFromAmax, SignalOp};
use te_overlap_gemm::{RawTensor, Usage};

use crate::call::scaled;
use crate::layout::ScaleWords;
use crate::{Call, Cast, Kernel, NormTensors, Prologue, Queue, Scaling};

/// One operand to make.
pub(crate) struct Operand<'a> {
    pub from: RawTensor,
    pub prologue: Option<Prologue>,
    pub cast: Option<Cast>,
    /// Where it goes, in its final type.
    pub to: RawTensor,
    /// Where its FP8 transpose goes, or 0.
    pub transpose: Address,
    pub scales: ScaleWords,
    /// Room for the prologue's result, under current scaling.
    pub uncast: Address,
    /// Has the amax of `from`, unless it is 0. It needs no prologue and no `gatherer`.
    pub known_amax: Address,
    /// The engine that will gather it, whose ranks must use one scale.
    pub gatherer: Option<&'a Engine>,
    /// Where the sums of its rows go, and a workspace for them. It needs a transpose and no prologue.
    pub sums: Option<(RawTensor, Range<Address>)>,
}

impl<'a> Operand<'a> {
    /// With no prologue, transpose or sums, on one rank.
    pub fn new(from: RawTensor, cast: Option<Cast>, to: RawTensor, scales: ScaleWords) -> Self {
        Self {
            from,
            prologue: None,
            cast,
            to: scaled(to, scales.scale_inv),
            transpose: 0,
            scales,
            uncast: 0,
            known_amax: 0,
            gatherer: None,
            sums: None,
        }
    }
}

impl Call<'_> {
    pub(crate) fn norm_tensors(&self) -> NormTensors {
        let (x, saved) = (self.like_x(self.tensors.x), self.saved());
        let [mean, rsigma] =
            [saved.mean, saved.rsigma].map(|data| RawTensor::new(data, 1, x.rows, DType::F32));
        let gamma = self.vector(self.tensors.gamma, x.cols);
        NormTensors {
            x,
            gamma,
            mean,
            rsigma,
        }
    }
}

impl Queue<'_> {
    /// # Safety
    /// See [`Queue`]. The operand's tensors must be parts of the call's memory.
    pub(crate) unsafe fn make(&self, call: &Call, operand: &Operand) -> Result<()> {
        let Operand {
            from,
            prologue,
            mut to,
            scales,
            ..
        } = *operand;
        // SAFETY: every tensor here is the operand's or the call's.
        unsafe {
            let run_prologue = |prologue, z| match prologue {
                Prologue::Activation(activation) => self.launch(Kernel::Activate {
                    activation,
                    x: from,
                    z,
                }),
                Prologue::Norm(norm) => {
                    let (tensors, beta) = (
                        call.norm_tensors(),
                        call.vector(call.tensors.beta, from.cols),
                    );
                    self.launch(Kernel::Norm {
                        norm,
                        tensors,
                        beta,
                        z,
                    })
                }
            };
            let Some(cast) = operand.cast else {
                return prologue.map_or_else(
                    || self.copy(to, from.rowwise.data),
                    |it| run_prologue(it, to),
                );
            };
            let Scaling::Current {
                epsilon,
                is_power_of_two,
            } = cast.scaling
            else {
                (to.scale, to.amax) = (call.tensors.scale, call.tensors.amax);
                return match prologue {
                    Some(prologue) => run_prologue(prologue, to)
                        .and_then(|()| self.transpose(to, operand.transpose)),
                    None => self.cast(from, to, operand),
                };
            };

            // The amax goes straight into the table that the ranks gather.
            let table = operand.gatherer.map(Engine::scale_table);
            let is_known = operand.known_amax != 0;
            let amax = if is_known {
                operand.known_amax
            } else {
                scales.amax
            };
            let own = RawTensor::new(amax, 1, 1, DType::F32);
            let [own, all] = table
                .as_ref()
                .map_or([own; 2], |it| [it.own_slot(), it.matrix()]);
            let mut uncast = from;
            if let Some(prologue) = prologue {
                uncast = RawTensor::new(operand.uncast, to.rows, to.cols, from.dtype);
                let mut z = uncast;
                z.amax = own.rowwise.data;
                self.clear_amax(z.amax)?;
                run_prologue(prologue, z)?;
            } else if !is_known {
                let mut z = to;
                z.amax = own.rowwise.data;
                self.launch(Kernel::Amax { x: from, z })?;
            }
            if let Some(engine) = operand.gatherer {
                engine.gather_scale_table(self.stream)?;
            }
            let scale = ScaleFromAmax {
                amaxes: all.rowwise.data,
                count: all.rows.try_into().unwrap_or(u32::MAX),
                epsilon,
                largest: if cast.dtype == DType::E4M3 {
                    448.0
                } else {
                    57344.0
                },
                is_power_of_two,
                scale: scales.scale,
            };
            self.device.launch(&scale, self.stream)?;
            to.scale = scales.scale;
            self.cast(uncast, to, operand)
        }
    }

    /// For a kernel that only raises it. 0 means "none".
    ///
    /// # Safety
    /// As [`make`](Self::make).
    pub(crate) unsafe fn clear_amax(&self, amax: Address) -> Result<()> {
        if amax == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { self.device.signal(&[SignalOp::Store(amax, 0)], self.stream) }
    }

    /// Makes an operand again, with the scale that current scaling has found for it.
    ///
    /// # Safety
    /// As [`make`](Self::make).
    pub(crate) unsafe fn remake(&self, operand: &Operand) -> Result<()> {
        let mut to = operand.to;
        to.scale = operand.scales.scale;
        // SAFETY: the caller's promise is passed on.
        unsafe { self.cast(operand.from, to, operand) }
    }

    /// # Safety
    /// As [`make`](Self::make).
    unsafe fn cast(&self, x: RawTensor, mut z: RawTensor, operand: &Operand) -> Result<()> {
        if operand.transpose != 0 {
            z.columnwise = Usage {
                data: operand.transpose,
                ..z.rowwise
            };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match operand.sums.clone() {
                None => self.launch(Kernel::Cast { x, z }),
                Some((sums, workspace)) => (self.kernels).launch(
                    &Kernel::CastAndSum { x, z, sums },
                    workspace,
                    self.stream,
                ),
            }
        }
    }

    /// Writes the transpose of `x` to `to`, unless that is 0.
    ///
    /// # Safety
    /// As [`make`](Self::make).
    pub(crate) unsafe fn transpose(&self, x: RawTensor, to: Address) -> Result<()> {
        if to == 0 {
            return Ok(());
        }
        let z = RawTensor::new(to, x.cols, x.rows, x.dtype);
        let x = RawTensor::new(x.rowwise.data, x.rows, x.cols, x.dtype);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.launch(Kernel::Transpose { x, z }) }
    }
}
