# A script that writes build_info.cc, and leaves it untouched if nothing has changed.

if(NOT COMMIT AND EXISTS ${SOURCE}/.git)
  execute_process(COMMAND git describe --always --dirty --abbrev=12 --exclude=*
    WORKING_DIRECTORY ${SOURCE} OUTPUT_VARIABLE COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT COMMIT)
  set(COMMIT unknown)
endif()
file(CONFIGURE OUTPUT build_info.cc @ONLY CONTENT [[
#include "common/system/process/build_info.h"
const char* gradmesh::BuildCommit() { return "@COMMIT@"; }
const char* gradmesh::BuildBackEnds() { return "@BACK_ENDS@"; }
]])
