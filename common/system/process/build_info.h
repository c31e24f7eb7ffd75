#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_BUILD_INFO_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_BUILD_INFO_H_

// cmake/build_info.cmake writes the definitions.
namespace gradmesh {

const char* BuildCommit();
const char* BuildBackEnds();

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_BUILD_INFO_H_
