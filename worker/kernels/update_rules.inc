// The arithmetic of every optimizer, written once for all devices, with Keras 3's formulas and the
// settings that turn them into PyTorch's.
//
// `V` is one float or a vector of them. It converts from float, and has + - * /, Sqrt, Pow, Sign,
// Min and Max. `State` has Get(i) and Set(i, value), for the same elements of the variable's i-th
// tensor of optimizer state. There is no fused multiply-add, so that every vector width gives the
// same bits.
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
  const V slope = Sign(weight) * l1;
  if (l2 == 0) {
    gradient = gradient + slope;
    return weight * slope;
  }
  gradient = gradient + (slope + weight * (2 * l2));
  return weight * (slope + weight * l2);
}

template <typename V>
GM_HOST_DEVICE V Clamp(V value, float limit) {
  return Min(Max(value, V(-limit)), V(limit));
}

// Applies gradient clipping and then weight decay, which precede every rule.
struct Preparation {
  Preparation() = default;
  GM_HOST_DEVICE explicit Preparation(const UpdateTarget& target)
      : clip_value(target.clip_value), decay(target.decay), coupled_decay(target.coupled_decay) {
    if (const double limit = target.clip_norm; limit > 0) {
      scale = limit / fmax(sqrt(*target.gradient_squares) + target.clip_epsilon, limit);
    }
    is_needed = scale != 1 || clip_value > 0 || decay != 0 || coupled_decay != 0;
  }

  template <typename V>
  GM_HOST_DEVICE void Apply(V& weight, V& gradient) const {
    if (!is_needed) return;
    gradient = clip_value > 0 ? Clamp(gradient, clip_value) : gradient * scale;
    if (coupled_decay != 0) gradient = gradient + weight * coupled_decay;
    weight = weight - weight * decay;
  }

  float scale = 1;
  float clip_value = 0;
  float decay = 0;
  float coupled_decay = 0;
  bool is_needed = false;
};

// With momentum, state 0 is the velocity.
struct Sgd {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    const V descent = gradient * step.learning_rate;
    if (step.momentum == 0) return weight - descent;
    const V velocity = state.Get(0) * step.momentum - descent;
    state.Set(0, velocity);
    return weight +
           (step.variant ? velocity * step.momentum - descent : velocity) * step.outer_rate;
  }
};

// State 0 is the sum of squares.
struct Adagrad {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    const V squares = state.Get(0) + gradient * gradient;
    state.Set(0, squares);
    return weight -
           Ratio(gradient * step.learning_rate, Sqrt(squares + step.epsilon) + step.outer_epsilon);
  }
};

// State 0 is the mean square. The velocity follows if there is momentum, and then the mean if the
// rule is centered.
struct Rmsprop {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    V square = MovingMean(state.Get(0), gradient * gradient, step.square_rate);
    state.Set(0, square);
    if (step.variant) {
      const int index = step.momentum == 0 ? 1 : 2;
      const V mean = MovingMean(state.Get(index), gradient, step.square_rate);
      state.Set(index, mean);
      square = Max(square - mean * mean, V(0.0f));
    }
    const V descent =
        Ratio(gradient * step.learning_rate, Sqrt(square + step.epsilon) + step.outer_epsilon);
    if (step.momentum == 0) return weight - descent;
    const V velocity = state.Get(1) * step.momentum + descent;
    state.Set(1, velocity);
    return weight - velocity * step.outer_rate;
  }
};

// States 0 and 1 are the mean and the mean square. With AMSGrad, state 2 is the largest mean
// square.
struct Adam {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    const V mean = MovingMean(state.Get(0), gradient, step.mean_rate);
    V square = MovingMean(state.Get(1), gradient * gradient, step.square_rate);
    state.Set(0, mean);
    state.Set(1, square);
    if (step.variant) {
      square = Max(state.Get(2), square);
      state.Set(2, square);
    }
    return weight - Ratio(mean * step.learning_rate, Sqrt(square) + step.epsilon);
  }
};

// States 0 and 1 are the mean squares of the gradient and of the change.
struct Adadelta {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    const V square = MovingMean(state.Get(0), gradient * gradient, step.square_rate);
    const V change =
        Ratio(gradient * Sqrt(state.Get(1) + step.epsilon), Sqrt(square + step.epsilon));
    state.Set(0, square);
    state.Set(1, MovingMean(state.Get(1), change * change, step.square_rate));
    return weight - change * step.learning_rate;
  }
};

// States 0 and 1 are the sum of squares and the linear term.
struct Ftrl {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    if (step.learning_rate == 0) return weight;
    const V before = state.Get(0);
    const V squares = before + gradient * gradient;
    const V root = step.ftrl.power == 0.5f ? Sqrt(squares) : Pow(squares, step.ftrl.power);
    const V root_before = step.ftrl.power == 0.5f ? Sqrt(before) : Pow(before, step.ftrl.power);
    const V linear = state.Get(1) + (gradient + weight * (2 * step.ftrl.shrinkage) -
                                     (root - root_before) / step.learning_rate * weight);
    state.Set(0, squares);
    state.Set(1, linear);
    return Ratio(Clamp(linear, step.ftrl.l1) - linear,
                 (root + step.ftrl.beta) / step.learning_rate + 2 * step.ftrl.l2);
  }
};

// States 0 and 1 are the mean and the mean square.
struct Lamb {
  // Returns the factor by which one variable's learning rate is scaled.
  static GM_HOST_DEVICE float TrustRatio(const double* squares) {
    return squares[0] > 0 && squares[1] > 0 ? sqrt(squares[0] / squares[1]) : 1;
  }

  template <typename V, typename State>
  static GM_HOST_DEVICE V Direction(const UpdateStep& step, V gradient, State state, bool store) {
    const V mean = MovingMean(state.Get(0), gradient, step.mean_rate);
    const V square = MovingMean(state.Get(1), gradient * gradient, step.square_rate);
    if (store) {
      state.Set(0, mean);
      state.Set(1, square);
    }
    return Ratio(mean * step.mean_correction, Sqrt(square * step.square_correction) + step.epsilon);
  }

  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    return weight - Direction(step, gradient, state, /*store=*/true) * step.learning_rate;
  }
};

// State 0 is the mean, which moves at `square_rate` (1 - beta_2).
struct Lion {
  template <typename V, typename State>
  static GM_HOST_DEVICE V Apply(const UpdateStep& step, V weight, V gradient, State state) {
    const V mean = state.Get(0);
    state.Set(0, MovingMean(mean, gradient, step.square_rate));
    return weight - Sign(MovingMean(mean, gradient, step.mean_rate)) * step.learning_rate;
  }
};

// Applies one phase to the elements of one target. It copies its settings, so that the compiler
// knows that no store changes them.
template <typename Method, Phase kPhase>
class Pass {
 public:
  GM_HOST_DEVICE Pass(const UpdateStep& step, const UpdateTarget& target)
      : step_(step),
        preparation_(kPhase == Phase::kMeasureGradient ? Preparation() : Preparation(target)),
        l1_(target.l1),
        l2_(target.l2) {
    if (kPhase == Phase::kUpdate && step.rule == Rule::kLamb) {
      step_.learning_rate *= Lamb::TrustRatio(target.step_squares);
    }
  }

  // Adds to the phase's sums: the squares that it measures, or the penalty. An update also stores
  // the optimizer state, and returns the new weight.
  template <typename V, typename State>
  GM_HOST_DEVICE V Visit(V weight, V gradient, State state, V& first_sum, V& second_sum) const {
    if (l1_ != 0 || l2_ != 0) {
      const V penalty = Penalize(l1_, l2_, weight, gradient);
      if constexpr (kPhase == Phase::kUpdate) first_sum = first_sum + penalty;
    }
    preparation_.Apply(weight, gradient);
    if constexpr (kPhase == Phase::kMeasureGradient) {
      first_sum = first_sum + gradient * gradient;
    } else if constexpr (kPhase == Phase::kMeasureStep) {
      const V direction = Lamb::Direction(step_, gradient, state, /*store=*/false);
      first_sum = first_sum + weight * weight;
      second_sum = second_sum + direction * direction;
    } else {
      weight = Method::Apply(step_, weight, gradient, state);
    }
    return weight;
  }

 private:
  UpdateStep step_;
  const Preparation preparation_;
  const float l1_;
  const float l2_;
};

// The terms of Kernels::AddPenalty and Kernels::CountNonFinite.
struct PenaltyTerm {
  template <typename V>
  GM_HOST_DEVICE V operator()(V weight) const {
    V unused = 0.0f;
    return Penalize(l1, l2, weight, unused);
  }

  float l1;
  float l2;
};

struct NonFiniteTerm {
  // Only a finite value less itself is zero, and Sign is 1 or -1 for all else.
  template <typename V>
  GM_HOST_DEVICE V operator()(V value) const {
    const V sign = Sign(value - value);  // NOLINT(misc-redundant-expression)
    return sign * sign;
  }
};

// Calls `use` with the struct that implements a rule.
template <typename Use>
inline auto WithRule(Rule rule, Use use) {
  switch (rule) {
    case Rule::kAdagrad:
      return use(Adagrad());
    case Rule::kRmsprop:
      return use(Rmsprop());
    case Rule::kAdam:
      return use(Adam());
    case Rule::kAdadelta:
      return use(Adadelta());
    case Rule::kFtrl:
      return use(Ftrl());
    case Rule::kLamb:
      return use(Lamb());
    case Rule::kLion:
      return use(Lion());
    case Rule::kSgd:
      break;
  }
  return use(Sgd());
}

// Calls `use` with std::true_type if the optimizer state is in bfloat16, and else with
// std::false_type.
template <typename Use>
inline auto WithStateType(const UpdateStep& step, Use use) {
  return step.has_bfloat16_state ? use(std::true_type()) : use(std::false_type());
}
