#pragma once

#include "schedule/request.hpp"

namespace opstage {

// Where a model's inputs and outputs have their rows and their padding. It joins and pads the
// inputs of several requests, and cuts each one's rows out of the outputs. It never changes once it
// is made.
struct Layout {
  struct Axes {
    std::optional<size_t> rows;  // None for an input that the requests of a batch have in common.
    std::vector<size_t> padded;
    Value filler;
  };
  // Some rows of a request.
  struct Part {
    const Arguments* of;
    int64_t first, rows, length;
  };
  using Place = std::pair<size_t, size_t>;  // An input, and one of its axes.

  // Sets the ticket's key, size, rows and length. False if a named dimension has two sizes.
  bool measure(const Arguments& request, Ticket& ticket) const;
  // Throws if the parts do not go together after all.
  Arguments join(std::span<const Part> parts, int64_t length) const;
  // An output with no elements has nothing to share out, so it always fits.
  std::optional<Misfit> misfit(const Arguments& batch, int64_t rows, int64_t length,
                               bool padded) const;
  // The shape of an output for a request with these rows, out of the batch's `total`.
  Shape shape_for(const Output& batch, int64_t total, int64_t rows,
                  std::optional<int64_t> length) const;

  std::vector<Axes> inputs, outputs;
  std::vector<std::vector<Place>> named;  // Each lists the places of one named dimension.
};

}  // namespace opstage
