// The commit and the back ends of this build, for `--version`.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_BUILD_INFO_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_BUILD_INFO_H_

namespace gradmesh {

// cmake/build_info.cmake generates the definitions.
const char* BuildCommit();
const char* BuildBackEnds();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_BUILD_INFO_H_
