//! What the compiler can tell of the kernels. These need NVRTC on `LD_LIBRARY_PATH`, and no GPU.

use std::mem::offset_of;

use te_overlap_device::{DType, Source, Variant, compiler_messages};
use te_overlap_gemm::RawTensor;

use super::arguments::{Arguments, InputChunk, TileGroup};
use super::flags::{GAVE_UP, Progress};
use super::*;
use crate::epilogue::{Epilogue, MAX_OPERANDS};
use crate::swiglu::{SUBTILE_SIDE, SwigluArguments};
use crate::{GENERATIONS, Swiglu};

/// The plain product of matrices with these types of X, W and the result.
fn call(generation: &'static Generation, form: Form, types: [DType; 3]) -> FusedCall {
    let (address, rows, columns) = (0, 16, 16);
    let [x, w, d] = types.map(|dtype| Matrix {
        address,
        rows,
        columns,
        dtype,
    });
    FusedCall {
        generation,
        form,
        x,
        w,
        scales: [0; 2],
        epilogue: Epilogue::plain(d),
        w_slices: 1,
        swiglu: None,
    }
}

/// A call of each form that a collective takes, with each epilogue.
fn calls(generation: &'static Generation) -> Vec<FusedCall> {
    use DType::{Bf16, E4M3, E5M2, F16};
    let mut calls = Vec::new();
    for (form, types) in [
        (Form::KMajor, [Bf16; 3]),
        (Form::MnMajor, [F16; 3]),
        (Form::SplitAccumulation, [E5M2, E4M3, Bf16]),
    ] {
        let plain = call(generation, form, types);
        let d = plain.epilogue.result;
        let epilogue = Epilogue::bias(d, Matrix { rows: 1, ..d }).unwrap();
        calls.extend([plain, FusedCall { epilogue, ..plain }]);
    }
    for (form, has_bias) in [(Form::KMajor, false), (Form::SplitAccumulation, true)] {
        let plain = call(generation, form, [E4M3, E4M3, Bf16]);
        let d = plain.epilogue.result;
        let bias = has_bias.then_some(Matrix { rows: 1, ..d });
        let epilogue = Epilogue::row_scales(d, [0; 2], bias).unwrap();
        calls.push(FusedCall { epilogue, ..plain });
    }
    calls
}

fn widest(call: &FusedCall) -> usize {
    call.fusable(true).unwrap().kernel.widths[0].0
}

/// The compiler's warnings or errors for a variant, with `text` in place of its epilogue.
fn complaints(call: &FusedCall, variant: FusedVariant, text: String) -> String {
    let (name, text) = ("epilogue.cuh", text.leak());
    let messages = variant.with_source(|variant| {
        let header = Some(Source { name, text });
        compiler_messages(Variant { header, ..variant }, call.generation.capability)
    });
    messages.unwrap_or_else(|error| error.to_string())
}

/// The widest tile needs the most registers. ptxas also warns if it has to serialise the MMAs.
#[test]
#[ignore = "needs NVRTC"]
fn the_widest_variants_compile_with_no_spill_or_other_warning() {
    for call in GENERATIONS.iter().copied().flat_map(calls) {
        let complaints = complaints(
            &call,
            call.variant(widest(&call)),
            call.epilogue.kind.source.into(),
        );
        assert_eq!(complaints, "", "{}", call.variant(widest(&call)));
    }
}

/// Those of whole GEMMs fill the registers in other ways.
#[test]
#[ignore = "needs NVRTC"]
fn the_widest_whole_variants_compile_with_no_spill_or_other_warning() {
    use DType::{Bf16, E4M3, E5M2, F32};
    for &generation in GENERATIONS {
        for (form, types) in [
            (Form::BothMnMajor, [Bf16, Bf16, F32]),
            (Form::SplitAccumulation, [E5M2, E4M3, F32]),
            (Form::SplitAccumulation, [E5M2, E4M3, Bf16]),
        ] {
            let mut call = call(generation, form, types);
            call.epilogue.adds_to_result = true;
            let variant = call.whole_variant((generation.whole_widths)(&call)[0]);
            let complaints = complaints(&call, variant, call.epilogue.kind.source.into());
            assert_eq!(complaints, "", "{variant}");
        }
    }
}

/// The storers' registers are scarcest where they cast. Those of the forward pass load W in another way.
#[test]
#[ignore = "needs NVRTC"]
fn the_widest_variants_with_a_swiglu_compile_and_agree_with_rust() {
    use DType::{Bf16, E4M3, E5M2};
    let tensor = |columns, dtype| RawTensor::new(0, 16, columns, dtype);
    let mut cast = tensor(32, E5M2);
    (cast.scale, cast.rowwise.scale_inv, cast.amax) = (4, 4, 4);
    // SAFETY: neither is run.
    let [forward, backward] = unsafe {
        [
            Swiglu::forward(tensor(16, Bf16), tensor(8, Bf16)),
            Swiglu::backward(tensor(32, Bf16), tensor(16, Bf16), cast),
        ]
    };
    for (form, swiglu) in [(Form::KMajor, forward), (Form::SplitAccumulation, backward)] {
        let call = call(&crate::SM90, form, [E5M2, E4M3, Bf16]);
        let call = call.then(swiglu.unwrap(), 4).unwrap();
        assert_eq!(disagreements(&call, &shared_facts(&call)), "");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_tile_that_needs_too_many_registers_is_a_warning() {
    let split = calls(&crate::SM90)[4];
    let complaints = complaints(
        &split,
        split.variant(224),
        split.epilogue.kind.source.into(),
    );
    assert!(complaints.contains("spill"), "{complaints}");
}

/// Expressions in CUDA C++, each with the value that Rust has for it.
type Facts = Vec<(String, usize)>;

/// The size of a struct, and the place and size of each field. None can be left out.
macro_rules! layout {
    ($name:ident: $($field:ident)+) => {{
        let _ = |$name { $($field: _),+ }: $name| ();
        let name = stringify!($name);
        let mut facts = vec![(format!("sizeof({name})"), size_of::<$name>())];
        $(
            let field = stringify!($field);
            facts.push((format!("OFFSET({name}, {field})"), offset_of!($name, $field)));
            facts.push((format!("sizeof({name}::{field})"), size_of_field(|it: &$name| &it.$field)));
        )+
        facts
    }};
}

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// All that is written down in both languages.
fn shared_facts(call: &FusedCall) -> Facts {
    let (generation, kernel) = (call.generation, call.fusable(true).unwrap().kernel);
    let variant = call.variant(widest(call));
    let [_, _, d_box] = (generation.boxes)(&variant);
    let constants = [
        ("kMaxFlags", MAX_FLAGS),
        ("kMaxRanks", MAX_RANKS),
        ("kMaxOperands", MAX_OPERANDS),
        ("kGaveUp", GAVE_UP.try_into().unwrap()),
        ("FP32", DType::F32 as usize),
        ("FP16", DType::F16 as usize),
        ("BF16", DType::Bf16 as usize),
        ("E4M3", DType::E4M3 as usize),
        ("E5M2", DType::E5M2 as usize),
        ("kThreads", (generation.threads)(&variant) as usize),
        ("kSubtileSide", SUBTILE_SIDE),
        ("kSharedBytes", generation.program.max_shared_bytes as usize),
        ("kMathWarpgroups", generation.storing_warps),
        ("kBlockBytes", kernel.k_block_bytes),
        ("kBoxRows", d_box[0]),
        ("kBoxColumns", d_box[1]),
    ];
    [
        Vec::from(constants.map(|(name, value)| (name.into(), value))),
        layout!(Progress: ready stored storing accepted next_ticket started_clusters give_ups_running),
        layout!(TileGroup: end_ticket first_block end_block first_column columns swizzle urgent stores),
        layout!(InputChunk: first_block end_block first_k_block),
        layout!(SwigluArguments: gate_up result transpose scale scale_inv amax rows vectors),
        layout!(Arguments: x w d progress starved scales operands parts total swiglu patience_ns max_give_ups
            is_retry gating_clusters ranks rank first_slot slot_rows slot_blocks m k_blocks slice_k first_ticket
            tickets counted_blocks first_summed_block input_chunk_mask tile_groups input_chunks),
    ]
    .concat()
}

fn disagreements(call: &FusedCall, facts: &Facts) -> String {
    let mut text = format!(
        "{}\n#include \"layout.cuh\"\n\
         #define OFFSET(type, field) __INTADDR__(&static_cast<type *>(nullptr)->field)\n",
        call.epilogue.kind.source
    );
    for (fact, value) in facts {
        text += &format!("static_assert({fact} == {value}, \"Rust has {fact} == {value}\");\n");
    }
    complaints(call, call.variant(widest(call)), text)
}

#[test]
#[ignore = "needs NVRTC"]
fn rust_and_cuda_agree_on_the_arguments_and_constants() {
    for &generation in GENERATIONS {
        let call = calls(generation)[0];
        assert_eq!(disagreements(&call, &shared_facts(&call)), "");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_field_in_another_place_is_named() {
    let call = calls(GENERATIONS[0])[0];
    let misplaced = (
        "OFFSET(Arguments, rank)".into(),
        offset_of!(Arguments, ranks),
    );
    let complaints = disagreements(&call, &vec![misplaced]);
    assert!(
        complaints.contains("Rust has OFFSET(Arguments, rank)"),
        "{complaints}"
    );
}
