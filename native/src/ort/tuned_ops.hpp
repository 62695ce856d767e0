// The ops of the domain opstage.tuned, which `precision=` puts in a graph.
//
// Linear(X, W, W2?, Residual?, PreScale?, PreBias?, PostScale?, PostBias?, Mask?)
//   h = activation(pre_norm(X) @ W)    a packed weight holds its bias, and may be gated
//   h = attention(thirds of h, Mask)   if `heads` is given
//   Y = post_norm(h @ W2 + Residual)
// Attention(Q, K, V, Mask?), on [sequences, tokens, heads * size]
//
// The mask is added to the scores. A second output, if there is one, takes the probabilities.
#pragma once

#include <string_view>

#include "ort/api.hpp"

namespace opstage::ort {

// They cost a session 29 kB, so they are left out if the model's bytes are given and never name
// them.
void add_tuned_ops(OrtSessionOptions* options, std::string_view model);

}  // namespace opstage::ort
