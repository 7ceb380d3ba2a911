// Fits y = w·x by gradient descent. Each worker draws its own samples, and Poseidon averages the gradients.
#include <poseidon/poseidon.h>

#include <array>
#include <cstddef>
#include <iostream>
#include <numeric>
#include <random>

namespace {

constexpr int features = 3;
using Vector = std::array<float, features>;

constexpr Vector true_weights = {2.0F, -3.0F, 0.5F};
constexpr int steps = 200;
constexpr int batch = 32;
constexpr float learning_rate = 0.1F;

float dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F); }

/// The gradient of half the mean squared error, on a fresh batch.
Vector batch_gradient(const Vector& weights, std::mt19937& random) {
  std::normal_distribution<float> normal;
  Vector gradient{};
  for (int sample = 0; sample < batch; ++sample) {
    Vector x{};
    for (float& value : x) value = normal(random);
    const float error = dot(weights, x) - dot(true_weights, x);
    for (std::size_t i = 0; i < x.size(); ++i) gradient[i] += error * x[i] / batch;
  }
  return gradient;
}

void train(poseidon::Session& session) {
  Vector weights{};
  Vector gradient{};
  poseidon::Model model = session.add_model({{.name = "weights", .weights = {weights.data(), {features}}}});

  std::mt19937 random(session.rank());
  for (int step = 0; step < steps; ++step) {
    gradient = batch_gradient(weights, random);
    model.push(0, {.buffer = {gradient.data(), {features}}});
    // A deeper model would compute its other layers' gradients here, while this one travels.
    model.wait(0);
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= learning_rate * gradient[i];
  }

  if (!session.is_chief()) return;
  std::cout << "workers: " << session.size() << "\nweights:";
  for (const float weight : weights) std::cout << ' ' << weight;
  std::cout << '\n';
}

}  // namespace

// Workers call `train`, and servers serve until the workers have finished.
int main() { return poseidon::run({}, train); }
