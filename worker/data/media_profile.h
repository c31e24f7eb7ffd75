// Finds out, for `gradmesh new`, whether a column holds images or sounds, and of what size.

#ifndef GRADMESH_WORKER_DATA_MEDIA_PROFILE_H_
#define GRADMESH_WORKER_DATA_MEDIA_PROFILE_H_

#include "common/storage/file_system.h"
#include "gradmesh/v1/data.pb.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// Counts the cell in `column` if it holds or names an image or a sound, and returns whether it
// does. Some of the files are decoded for their sizes, which stay 0 if none of them can be.
bool SurveyMediaCell(FileSystem& files, const Cell& cell, const FileFacts& table,
                     v1::DataSurvey::Column& column);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_PROFILE_H_
