#ifndef GRADMESH_TESTS_SANITIZERS_PLAIN_HEADERS_H_
#define GRADMESH_TESTS_SANITIZERS_PLAIN_HEADERS_H_

// Comes first in every file. If the headers of Abseil and protobuf knew of ThreadSanitizer, they
// would add members and calls that their libraries, which are built without it, do not have.

#include "absl/base/config.h"

#undef ABSL_HAVE_THREAD_SANITIZER

#endif  // GRADMESH_TESTS_SANITIZERS_PLAIN_HEADERS_H_
