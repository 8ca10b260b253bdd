#include "harness/trial.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

namespace te_overlap::test {

TensorWrapper no_tensor() { return {nullptr, Shape{0}, DType::kBFloat16}; }

Trial::Trial(const Group &group, const Case &spec, const Schedule &schedule, Object object)
    : case_(spec),
      schedule_(schedule),
      ranks_(group.size),
      index_(group.index()),
      reference_(spec, group.size, group.number()) {
  group.rank.doing(spec.describe());
  if (spec.op == Op::kExternalAg) {
    lender_ = std::make_unique<Trial>(group, Case{.seed = spec.seed + 1}, schedule);
    group.rank.doing(spec.describe());
  }
  object_ = object ? std::move(object) : make_object(group, spec);
  add_operands();
}

char *Trial::slot() const {
  const size_t elements = case_.rows * case_.repeat * case_.buffer_width();
  return buffer() + index_ * elements * size_of(case_.buffer_type());
}

const Operand &Trial::operand(const std::string &name) const {
  const auto found = std::ranges::find(operands_, name, &Operand::name);
  if (found == operands_.end()) throw std::invalid_argument("this case has no " + name);
  return *found;
}

void Trial::feed() {
  if (done_ >= schedule_.calls) throw std::out_of_range("the trial has no data for another call");
  if (lender_) lender_->feed();
  for (const Operand &each : operands_) each.feed(done_);
}

void Trial::collect() {
  if (lender_) lender_->collect();
  for (const Operand &each : operands_) each.collect(done_);
  ++done_;
}

void Trial::copy_into_buffer() {
  if (case_.reduces_gemm()) return;
  if (case_.op == Op::kRingAg && case_.jax_operands) {
    object_->copy_into_buffer(main_stream(), source_, true);
    return;
  }
  cudaStream_t stream = main_stream();
  if (lender_) {
    // In MXFP8 backward, PyTorch follows a ring all-gather with work on its send stream.
    lender_->queue();
    if (on_gpu()) stream = as_ring(lender_->object_)._stream_send.at(0);
  }
  // A GEMM on the main stream fills a bulk reduce-scatter's buffer. For its other collectives
  // PyTorch copies on `_stream_comm`, and never joins that stream back.
  if (on_gpu() && !case_.is_ring() && (case_.gathers() || case_.late_copy)) {
    const Collective &object = as_collective(object_);
    check_cuda(cudaEventRecord(object._start_d2dcopy, stream), "cudaEventRecord");
    check_cuda(cudaStreamWaitEvent(object._stream_comm, object._start_d2dcopy), "cudaStreamWait");
    stream = object._stream_comm;
  }
  if (case_.late_copy) delay(stream, std::chrono::milliseconds(3));
  copy(case_.gathers() ? slot() : buffer(), source_.dptr(), source_.bytes(), stream);
}

void Trial::fill() {
  feed();
  copy_into_buffer();
}

void Trial::invoke() {
  Arguments &with = arguments_;
  const auto call = [&](auto method, auto &...last) {
    const bool use_split_accumulator = case_.seed % 2 == 0;
    ((*object_).*method)(with.a, with.transa, with.b, with.transb, with.d, with.bias,
                         with.pre_gelu_out, with.workspace, with.grad, with.accumulate,
                         use_split_accumulator, last..., main_stream());
  };
  using Core = CommOverlapCore;
  const bool atomic = case_.options.atomic_gemm;
  if (case_.op == Op::kRingAg) {
    call(atomic ? &Core::atomic_gemm_overlap_ag : &Core::split_overlap_ag, with.extra);
  } else if (case_.reduces_gemm()) {
    call(atomic ? &Core::atomic_gemm_overlap_rs : &Core::split_overlap_rs, with.extra);
  } else if (case_.is_bulk()) {
    if (buffer_scale_inv_ != nullptr) object_->set_ubuf_scale_inv(buffer_scale_inv_);
    const CommOverlapType type = case_.gathers() ? CommOverlapType::AG : CommOverlapType::RS;
    call(&Core::bulk_overlap, type, with.extra);
  } else {
    const PointToPoint &ring = as_ring(lender_->object_);
    // Odd seeds pass one stream twice, as PyTorch does when the lender is a collective object.
    cudaStream_t send = case_.seed % 2 == 0 ? ring._stream_send.at(0) : ring._stream_recv;
    object_->bulk_overlap_external_ag(send, ring._stream_recv, main_stream());
  }
}

void Trial::queue() {
  copy_into_buffer();
  invoke();
}

void Trial::step() {
  const auto dawdle = [&](int parity) {
    if (schedule_.slow_rank && done_ / 4 % ranks_ == index_ && done_ % 2 == parity) {
      std::this_thread::sleep_for(std::chrono::milliseconds(on_gpu() ? 4 : 1));
    }
  };
  dawdle(1);
  feed();
  const bool mixed_in = schedule_.replay == Replay::kMixed && done_ / 2 % 2 == 1;
  if (has_graphs() && (schedule_.replay == Replay::kAll || mixed_in)) {
    if (!graph_) graph_.emplace([this] { queue(); });
    graph_->replay();
  } else {
    queue();
  }
  dawdle(0);
  collect();
}

void Trial::finish() {
  while (done_ < schedule_.calls) step();
  expect_exact();
}

size_t Trial::judge(bool allow_nan) {
  synchronize();
  if (lender_) lender_->judge(allow_nan);
  size_t nan = 0;
  for (int call = 0; call < done_; ++call) {
    nan = 0;
    for (const Operand &each : operands_) {
      if (!each.is_output()) continue;
      const Operand::Verdict verdict = each.judge(call, digest_);
      nan += verdict.nan;
      if (verdict.wrong == 0 && (allow_nan || verdict.nan == 0)) continue;
      ADD_FAILURE() << case_.describe() << ": rank " << index_ << " of " << ranks_ << ", call "
                    << call << ", " << (verdict.wrong > 0 ? verdict.first_wrong : verdict.first_nan)
                    << " (" << verdict.wrong << " wrong, " << verdict.nan << " NaN)";
      return nan;
    }
  }
  return nan;
}

void Trial::expect_exact() {
  EXPECT_GT(done_, 0) << "nothing to check";
  judge(false);
}

size_t Trial::expect_right_or_nan() { return judge(true); }

bool Trial::outputs_untouched() const {
  return std::ranges::all_of(operands_, &Operand::untouched);
}

void Trial::destroy_object() {
  graph_.reset();
  object_.reset();
  if (lender_) lender_->destroy_object();
}

void check(const Group &group, const Case &spec, const Schedule &schedule) {
  try {
    Trial(group, spec, schedule).finish();
  } catch (const std::exception &error) {
    ADD_FAILURE() << spec.describe() << ": " << error.what();
  }
}

}  // namespace te_overlap::test
