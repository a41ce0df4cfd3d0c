// Balancing small square matrices. Each lane works on the matrix of one row.
#pragma once

#include "../kernel_set.h"
#include "functions.h"
#include "scratch.h"

namespace engine::ISA {

class Sinkhorn : public Stage {
 public:
  Sinkhorn(Rows x, int iterations, float eps, Rows out)
      : x_(x), out_(out), iterations_(iterations), eps_(eps) {}

  int plan(int) override { return ceil_div(x_.count(), kLanes); }

  void run(int task) override {
    const int n = x_.width, first = task * kLanes, lanes = min(kLanes, x_.count() - first);
    F* cells = scratch<Use::sums, F>(n * n);
    for (int cell = 0; cell < n * n; ++cell) {
      cells[cell] = F{};
      for (int lane = 0; lane < lanes; ++lane)
        cells[cell][lane] = x_.row(first + lane, cell / n)[cell % n];
    }
    // Divides each of the n lines that start `apart` by the sum of its cells, which lie `step`
    // apart.
    const auto normalise = [&](int apart, int step, float eps) {
      for (F* line = cells; line < cells + n * apart; line += apart) {
        F total{};
        for (int i = 0; i < n; ++i) total += line[i * step];
        for (int i = 0; i < n; ++i) line[i * step] /= total + eps;
      }
    };
    for (F* column = cells; column < cells + n; ++column) {
      F top = *column;
      for (int i = 1; i < n; ++i) top = max(top, column[i * n]);
      for (int i = 0; i < n; ++i) column[i * n] = exp(column[i * n] - top);
    }
    normalise(1, n, 0);
    for (int cell = 0; cell < n * n; ++cell) cells[cell] += eps_;
    for (int turn = 0; turn < iterations_; ++turn) {
      if (turn) normalise(1, n, eps_);
      normalise(n, 1, eps_);
    }
    for (int cell = 0; cell < n * n; ++cell)
      for (int lane = 0; lane < lanes; ++lane)
        out_.row(first + lane, cell / n)[cell % n] = cells[cell][lane];
  }

 private:
  const Rows x_, out_;
  const int iterations_;
  const float eps_;
};

}  // namespace engine::ISA
