// The random changes to training images. Their distributions are those of torchvision's transforms.

#ifndef GRADMESH_WORKER_DATA_MEDIA_AUGMENT_H_
#define GRADMESH_WORKER_DATA_MEDIA_AUGMENT_H_

#include <array>
#include <cstdint>
#include <string_view>

#include "common/base/box.h"
#include "gradmesh/v1/media.pb.h"
#include "worker/data/media/image.h"

namespace gradmesh::data {

// The changes to one image in one epoch, which are a pure function of the key. Each change has
// draws of its own, so switching one on does not alter the others.
class Augmentation {
 public:
  // `options` must outlive this object.
  Augmentation(const v1::ImageSpec::Augment& options, uint64_t key)
      : options_(options), key_(key) {}

  bool crops() const { return !options_.crop().empty(); }
  // Returns the rows and the columns of a crop of an image of this size, as RandomResizedCrop does.
  std::array<Range, 2> Crop(int64_t height, int64_t width) const;
  // The axis is 0 for rows, and 1 for columns.
  int64_t Shift(int axis, int64_t length) const;
  bool Flips(int axis) const;
  // Changes brightness, contrast, saturation and hue in a random order, as ColorJitter does.
  void ChangeColors(Image& image) const;

 private:
  double Uniform(std::string_view purpose, uint64_t index, double low, double high) const;

  const v1::ImageSpec::Augment& options_;
  const uint64_t key_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_AUGMENT_H_
