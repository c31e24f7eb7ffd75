// The arithmetic of every optimizer, written once for all devices, with Keras 3's formulas.
//
// `V` is one float or a vector of them. It converts from float, and has + - * /, Sqrt, Sign and
// Max. `Slots` reads and writes the same elements of the variable's slots. There is no fused
// multiply-add, so that every vector width gives the same bits.
//
// Include this inside the namespace that defines those operations: a compiler inlines vector
// instructions only into code that is compiled for the same instruction set.

template <typename V>
GM_HOST_DEVICE V MovingMean(V mean, V newest, float rate) {
  return mean + (newest - mean) * rate;
}

// With an epsilon of 0, an element that has never had a gradient stays as it is.
template <typename V>
GM_HOST_DEVICE V Ratio(V numerator, V denominator) {
  return numerator / Max(denominator, V(1e-30f));
}

// Adds the gradient of the penalties to `gradient`, and returns their value.
template <typename V>
GM_HOST_DEVICE V Penalize(float l1, float l2, V weight, V& gradient) {
  const V sign = Sign(weight);
  gradient = gradient + (sign * l1 + weight * (2 * l2));
  return weight * (sign * l1 + weight * l2);
}

// Slot 0, with momentum: the velocity.
struct Sgd {
  template <typename V, typename Slots>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, Slots slots) {
    const V descent = gradient * step.learning_rate;
    if (step.momentum == 0) return weight - descent;
    const V velocity = slots.Get(0) * step.momentum - descent;
    slots.Set(0, velocity);
    return weight + (step.nesterov ? velocity * step.momentum - descent : velocity);
  }
};

// Slot 0: the sum of squares.
struct Adagrad {
  template <typename V, typename Slots>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, Slots slots) {
    const V squares = slots.Get(0) + gradient * gradient;
    slots.Set(0, squares);
    return weight - Ratio(gradient * step.learning_rate, Sqrt(squares + step.epsilon));
  }
};

// Slot 0: the mean square. Slot 1, with momentum: the velocity.
struct Rmsprop {
  template <typename V, typename Slots>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, Slots slots) {
    const V square = MovingMean(slots.Get(0), gradient * gradient, step.square_rate);
    slots.Set(0, square);
    const V descent = Ratio(gradient * step.learning_rate, Sqrt(square + step.epsilon));
    if (step.momentum == 0) return weight - descent;
    const V velocity = slots.Get(1) * step.momentum + descent;
    slots.Set(1, velocity);
    return weight - velocity;
  }
};

// Slots 0 and 1: the mean and the mean square.
struct Adam {
  template <typename V, typename Slots>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, Slots slots) {
    const V mean = MovingMean(slots.Get(0), gradient, step.mean_rate);
    const V square = MovingMean(slots.Get(1), gradient * gradient, step.square_rate);
    slots.Set(0, mean);
    slots.Set(1, square);
    return weight - Ratio(mean * step.learning_rate, Sqrt(square) + step.epsilon);
  }
};

// Calls `use` with the struct that implements a rule.
template <typename Use>
GM_HOST_DEVICE auto WithRule(Rule rule, Use use) {
  switch (rule) {
    case Rule::kAdagrad:
      return use(Adagrad());
    case Rule::kRmsprop:
      return use(Rmsprop());
    case Rule::kAdam:
      return use(Adam());
    case Rule::kSgd:
      break;
  }
  return use(Sgd());
}
