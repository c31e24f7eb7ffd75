// Maps training steps to positions in the data.

#ifndef GRADMESH_COMMON_JOB_BATCH_SCHEDULE_H_
#define GRADMESH_COMMON_JOB_BATCH_SCHEDULE_H_

#include <cstdint>

#include "common/base/box.h"
#include "gradmesh/v1/checkpoint.pb.h"

namespace gradmesh {

// The batches that take a job from a starting position to its end. An epoch's last batch may be
// short. Positions count rows, so a job that resumes with another batch size still sees each row
// once per epoch.
class BatchSchedule {
 public:
  BatchSchedule(const v1::JobSpec& spec, const v1::DataSummary& data,
                const v1::Position& start = {})
      : train_(spec.train()), rows_(data.train_rows()), start_(start) {}

  // Returns the position after `step`, which must not be before the starting step.
  v1::Position After(int64_t step) const {
    const int64_t taken = step - start_.step();
    const int64_t later = taken - StepsFrom(start_.rows());
    v1::Position position;
    position.set_step(step);
    position.set_epochs(start_.epochs() + (later < 0 ? 0 : 1 + later / StepsFrom(0)));
    position.set_rows(later < 0 ? start_.rows() + taken * train_.batch_size()
                                : later % StepsFrom(0) * train_.batch_size());
    return position;
  }

  // Returns the job's final step. It is less than the starting step if the start lies beyond the
  // job's end.
  int64_t last_step() const {
    if (train_.has_steps()) return train_.steps();
    const int64_t epochs = train_.epochs() - start_.epochs();
    if (epochs <= 0) return start_.step() - (epochs < 0 || start_.rows() > 0 ? 1 : 0);
    int64_t steps = 0;
    const bool overflow =
        __builtin_mul_overflow(epochs - 1, StepsFrom(0), &steps) ||
        __builtin_add_overflow(steps, start_.step() + StepsFrom(start_.rows()), &steps);
    return overflow ? INT64_MAX : steps;
  }

 private:
  // Returns the number of steps from a row to the end of its epoch.
  int64_t StepsFrom(int64_t row) const { return CeilDiv(rows_ - row, train_.batch_size()); }

  const v1::TrainSpec train_;
  const int64_t rows_;
  const v1::Position start_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_BATCH_SCHEDULE_H_
