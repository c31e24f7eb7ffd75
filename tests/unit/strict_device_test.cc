// Tests that the strict device catches the mistakes that it exists to catch.

#include "tests/doubles/strict_device/strict_device.h"

#include "ATen/ops/empty.h"
#include "ATen/ops/ones.h"
#include "c10/core/Event.h"
#include "c10/core/StreamGuard.h"
#include "c10/core/impl/VirtualGuardImpl.h"
#include "gmock/gmock.h"

namespace gradmesh::doubles::strict {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class StrictDevice : public testing::Test {
 protected:
  static void SetUpTestSuite() { Register(); }

  const at::Tensor ones_ = at::ones({3}, kDevice);
};

TEST_F(StrictDevice, RefusesToMixItsTensorsWithTheHosts) {
  EXPECT_THROW(ones_.add(at::ones({3})), c10::Error);
  EXPECT_THAT([&] { ones_.dot(at::ones({3})); }, ThrowsMessage<c10::Error>(HasSubstr("mixes")));
  EXPECT_EQ(ones_.mul(at::ones({}).mul(2)).sum().item<float>(), 6);
}

TEST_F(StrictDevice, CountsCopiesToTheHostAndWaits) {
  const int64_t copies = counts().copies_to_host;
  const int64_t waits = counts().waits;
  ones_.cpu();
  ones_.nonzero();
  ones_[0].item();
  at::ones({3}).to(kDevice, at::kFloat, /*non_blocking=*/true);
  EXPECT_EQ(counts().copies_to_host - copies, 3);
  EXPECT_EQ(counts().waits - waits, 4);
}

TEST_F(StrictDevice, ACopyOnAnotherStreamMustBeRecordedAndAwaited) {
  const c10::impl::VirtualGuardImpl streams(kDevice.type());
  const c10::Stream side = streams.getNewStream(kDevice);
  c10::Event copied(kDevice.type());
  at::Tensor staged;
  {
    const c10::StreamGuard guard(side);
    staged = at::empty({3}, kDevice)
                 .copy_(at::empty({3}, at::TensorOptions().pinned_memory(true)).fill_(1), true);
    copied.record(side);
  }
  EXPECT_THAT([&] { staged.sum(); }, ThrowsMessage<c10::Error>(HasSubstr("another stream")));
  streams.recordDataPtrOnStream(staged.storage().data_ptr(), streams.getStream(kDevice));
  EXPECT_TRUE(std::isnan(staged.sum().item<float>()));
  copied.block(streams.getStream(kDevice));
  EXPECT_EQ(staged.sum().item<float>(), 3);
}

}  // namespace

}  // namespace gradmesh::doubles::strict
