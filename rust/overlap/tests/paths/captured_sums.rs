//! In a graph, only an event for its start keeps waits for the fused GEMM's tiles behind it.

use te_overlap::{Array, Bootstrap, Collective, CpuGemm, DType, GemmChoice, Operands, Options};

use crate::quirky::{Quirk, Quirky, START};
use crate::{COLS, group_on, threads};

#[test]
fn a_captured_sum_awaits_the_kernels_start_and_takes_library_gemms_if_it_cannot() {
    for (quirk, waits) in [(Quirk::None, Some(1)), (Quirk::NoStartEvents, None)] {
        threads::run(2, |bootstrap| {
            let (device, dtype) = (Quirky::open(quirk), DType::Bf16);
            let group = group_on(device.clone(), bootstrap, |settings| {
                settings.gemm = GemmChoice::Fused;
            });
            let object = Collective::new(&group, bootstrap, &Options::new(2, COLS, dtype)).unwrap();
            let filled = |rows, cols, value| {
                Array::new(&device, rows, cols, dtype, &vec![value; rows * cols]).unwrap()
            };
            let (weight, product) = (filled(COLS, 8, 1.0), filled(2, COLS, 0.0));
            let input = filled(2, 8, 1.0 + bootstrap.rank() as f32);
            let operands = Operands::new(weight.tensor(), input.tensor(), product.tensor());
            let (gemm, owner) = (
                CpuGemm::new(&device).unwrap(),
                device.create_stream(0).unwrap(),
            );
            let (sums, stream) = ([(); 2].map(|()| filled(1, COLS, 0.0)), owner.stream());
            let call = |sum: &Array| {
                (object.gemm_reduce_scatter(&gemm, &operands, sum.tensor(), stream)).unwrap();
            };

            call(&sums[0]);
            assert_eq!(START.get(), None);
            // SAFETY: the graph is dropped first, after the results have been read.
            unsafe { device.begin_capture(stream).unwrap() };
            call(&sums[1]);
            let mut graph = device.end_capture(stream).unwrap();
            assert_eq!(START.get().map(|(_, waits)| waits), waits);
            graph.replay(stream).unwrap();
            assert!(sums.iter().all(|sum| sum.read().unwrap() == [24.0; COLS]));
        });
    }
}
