// softmax(Q K^T / sqrt(depth)) V for each image and head, a block of queries at a time.
#pragma once

#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace sddm::SDDM_TARGET {

class Attention {
  static constexpr int64_t kQueries = 8 * kRows;

 public:
  Attention(const AttentionArgs& a, int64_t threads)
      : a(a),
        threads(threads),
        pitch(a.pitch),
        out_pitch(a.heads * a.depth),
        score_stride(odd_lines(a.tokens)),
        keys(whole_lanes(a.tokens) * a.depth, threads),
        values(a.tokens * whole_lanes(a.depth), threads),
        scores(kQueries * (score_stride + kPanel), threads) {}

  void run() const {
    // With too few heads to go round, threads share a head's queries.
    const int64_t heads = a.images * a.heads,
                  shares = heads < 4 * threads && heads % threads ? threads : 1;
    parallel_evenly(heads * shares, threads, [&](int64_t task, int64_t worker) {
      const int64_t image = task / shares / a.heads, head = task / shares % a.heads,
                    share = task % shares;
      const int64_t start = image * a.tokens * pitch + head * a.depth;
      float* out = a.out + image * a.tokens * out_pitch + head * a.depth;
      pack(a.k + start, a.v + start, worker);
      const int64_t end = a.tokens * (share + 1) / shares;
      for (int64_t at = a.tokens * share / shares; at < end; at += kQueries)
        attend(a.q + start + at * pitch, smaller(kQueries, end - at), worker, out + at * out_pitch);
    });
  }

 private:
  // K^T and V, as the panels that a product reads.
  void pack(const float* k, const float* v, int64_t worker) const {
    for (int64_t first = 0; first < a.tokens; first += kPanel) {
      const int64_t width = panel_width(first, a.tokens);
      float* panel = keys.slice(worker) + first * a.depth;
      const int64_t count = smaller(width, a.tokens - first);
      if (count < width) std::memset(panel, 0, 4 * width * a.depth);
      transpose(k + first * pitch, pitch, count, a.depth, panel, width);
    }
    for (int64_t first = 0; first < a.depth; first += kPanel) {
      const int64_t width = panel_width(first, a.depth);
      float* panel = values.slice(worker) + first * a.tokens;
      for (int64_t t = 0; t < a.tokens; ++t)
        for (int64_t c = 0; c < width; c += kLanes)
          store(panel + t * width + c, load(v + t * pitch + first + c, a.depth - first - c));
    }
  }

  // Turns products into weights, and returns their sum.
  SDDM_INLINE float exponentiate(float* row) const {
    const float scale = 1 / sqrtf(float(a.depth));
    for (int64_t t = a.tokens; t % kLanes; ++t) row[t] = row[0];
    Vec largest = load(row), sum{};
    for (int64_t t = kLanes; t < a.tokens; t += kLanes) largest = larger(largest, load(row + t));
    float peak = largest[0];
    for (int i = 1; i < kLanes; ++i) peak = larger(peak, largest[i]);
    for (int64_t t = 0; t < a.tokens; t += kLanes) {
      // Smaller weights count for nothing, and would lead to slow denormals.
      const Vec weight = Math::exp(Math::clip((load(row + t) - peak) * scale, -50.0f, 0.0f));
      store(row + t, weight);
      sum += keep(first_lanes(a.tokens - t), weight);
    }
    return total(sum);
  }

  void attend(const float* q, int64_t count, int64_t worker, float* out) const {
    float *score = scores.slice(worker), *mixed = score + kQueries * score_stride;
    for (int64_t first = 0; first < a.tokens; first += kPanel)
      multiply({q, pitch, 1, count, a.depth, keys.slice(worker) + first * a.depth,
                panel_width(first, a.tokens), score + first, score_stride});
    float inverse[kQueries];
    for (int64_t row = 0; row < count; ++row)
      inverse[row] = 1 / exponentiate(score + row * score_stride);
    for (int64_t first = 0; first < a.depth; first += kPanel) {
      const int64_t width = panel_width(first, a.depth);
      multiply({score, score_stride, 1, count, a.tokens, values.slice(worker) + first * a.tokens,
                width, mixed, kPanel});
      for (int64_t row = 0; row < count; ++row)
        for (int64_t c = 0; c < width; c += kLanes)
          store(out + row * out_pitch + first + c, load(mixed + row * kPanel + c) * inverse[row],
                a.depth - first - c);
    }
  }

  const AttentionArgs& a;
  const int64_t threads, pitch, out_pitch, score_stride;
  const Scratch keys, values, scores;
};

inline void attention(const AttentionArgs& a, const Launch& launch) {
  Attention(a, launch.threads).run();
}

}  // namespace sddm::SDDM_TARGET
