// The storer warps of a GEMM with a SwiGLU. They read the rounded product from the boxes while the
// next tile is multiplied, so the math warps have no more work than usual.
#pragma once

#include "store.cuh"

// The subtiles that lie side by side in 32 rows of the boxes. In the forward pass the product has a
// subtile of gate, and then the same columns of up, as `load_block` has laid W out.
class Subtiles {
 public:
  // `boxes` are their rows of the first box, and `at` is their place in the product.
  DEVICE Subtiles(const Arguments &arguments, u32 boxes, Corner at)
      : arguments_(arguments),
        boxes_(boxes),
        row_(at.plane * arguments.slot_rows + at.row + subtile_row(0)),
        vector_(at.column / kSubtilesTogether / 8 + subtile_vector()),
        rows_inside_(at.plane < arguments.ranks
                         ? arguments.slot_rows - min(arguments.slot_rows, at.row + subtile_row(0))
                         : 0) {}

  DEVICE void forward(Swiglu &swiglu) const {
#pragma unroll 1
    for (u32 step = 0; step < kSteps; step++) {
      if (!is_inside(step)) continue;
      const GateAndUp both = {load_shared(in_boxes(step)), load_shared(in_boxes(step, 1))};
      swiglu.store(row(step), vector(step), both);
      swiglu.forward(row(step), vector(step), both);
    }
  }

  DEVICE void backward(Swiglu &swiglu) const {
    const auto prefetch = [&](u32 step) {
      if (step < kSteps && is_inside(step)) swiglu.prefetch(row(step), vector(step));
    };
    GateAndUp next = {};
    if (is_inside(0)) next = swiglu.load(row(0), vector(0));
#pragma unroll 1
    for (u32 step = 1; step < kPrefetchSteps; step++) prefetch(step);
#pragma unroll 1
    for (u32 step = 0; step < kSteps; step++) {
      const GateAndUp both = next;
      if (step + 1 < kSteps && is_inside(step + 1)) {
        next = swiglu.load(row(step + 1), vector(step + 1));
      }
      prefetch(step + kPrefetchSteps);
      if (!is_inside(step)) continue;
      const uint4 cast =
          swiglu.backward(row(step), vector(step), both, load_shared(in_boxes(step)));
      // The registers cannot keep a subtile, so it waits in the place of its gradient.
      if (swiglu.transposes()) store_shared(in_boxes(step), cast);
      if (swiglu.transposes() && step % kSubtileSteps == kSubtileSteps - 1) {
        transpose(swiglu, step - (kSubtileSteps - 1));
      }
    }
  }

 private:
  static constexpr u32 kSubtilesTogether = SWIGLU == FORWARD ? 2 : 1;
  static constexpr u32 kSteps =
      kMoveBoxes * kBoxColumns / (kSubtilesTogether * kSubtileSide) * kSubtileSteps;
  // Gate and up come into L2 so many steps ahead, and into registers one step ahead.
  static constexpr u32 kPrefetchSteps = 6;

  DEVICE u32 row(u32 step) const { return row_ + step % kSubtileSteps; }
  DEVICE u32 vector(u32 step) const { return vector_ + step / kSubtileSteps * kSubtileVectors; }

  DEVICE bool is_inside(u32 step) const {
    return step % kSubtileSteps < rows_inside_ && vector(step) < arguments_.swiglu.vectors;
  }

  DEVICE u32 in_boxes(u32 step, u32 subtiles_on = 0) const {
    const u32 subtile = step / kSubtileSteps * kSubtilesTogether + subtiles_on;
    return box_address(boxes_, subtile_row(step % kSubtileSteps),
                       subtile * kSubtileVectors + subtile_vector());
  }

  DEVICE void transpose(const Swiglu &swiglu, u32 first_step) const {
    uint4 rows[kSubtileSteps];
#pragma unroll
    for (u32 i = 0; i < kSubtileSteps; i++) rows[i] = load_shared(in_boxes(first_step + i));
    swiglu.store_transposed(row_, vector(first_step), rows);
  }

  const Arguments &arguments_;
  const u32 boxes_, row_, vector_, rows_inside_;
};

DEVICE void store_through_swiglu(const Arguments &arguments, Shared &shared, u32 storer) {
  const Handover &handover = shared.handovers[storer / kStorers];
  const u32 boxes = shared_address(shared.boxes[storer / kStorers]);
  Swiglu swiglu(arguments.swiglu);
  // In 16 bits all moves go through one buffer.
  for (u32 moves = 0;; moves++) {
    await_barrier(&handover.full[0], moves % 2);
    const Corner tile = handover.at;
    if (tile.column == kNone) return swiglu.end();
    const u32 column = tile.column + moves % kMoves * kMoveBoxes * kBoxColumns;
#pragma unroll 1
    for (u32 row = storer % kStorers * kSubtileSide; row < kBoxRows;
         row += kStorers * kSubtileSide) {
      const Subtiles subtiles(arguments, boxes + row * kBoxRowBytes,
                              {column, tile.row + row, tile.plane});
      SWIGLU == FORWARD ? subtiles.forward(swiglu) : subtiles.backward(swiglu);
    }
    arrive_as_warp(&handover.empty[0]);
  }
}
