// Copies of boxes between the tensors and shared memory. What lies outside a tensor is loaded as
// zeros, and is not stored. Cache hints only slow these down.
#pragma once

#include "barrier.cuh"

#define LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void prefetch_map(const TensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

DEVICE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void load_box(u32 to, const TensorMap &map, Corner at, u32 barrier) {
  asm volatile(LOAD_BOX " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.plane), "r"(barrier)
               : "memory");
}

// To the same place, and the same barrier, in both CTAs of the cluster.
DEVICE void multicast_box(u32 to, const TensorMap &map, Corner at, u32 barrier) {
  asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
               "l"(&map), "r"(at.column), "r"(at.row), "r"(at.plane), "r"(barrier), "h"(u16{3})
               : "memory");
}

#define STORE_OPERANDS                                                                  \
  " [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(at.column), "r"(at.row), "r"(at.plane), \
      "r"(from) : "memory"

DEVICE void store_box(const TensorMap &map, Corner at, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group" STORE_OPERANDS);
}

// L2 adds each element to the tensor's, and rounds the sum. In fp32 it takes subnormal values as 0.
DEVICE void add_box(const TensorMap &map, Corner at, u32 from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group" STORE_OPERANDS);
}
