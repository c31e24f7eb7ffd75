gradmesh_library(data
  SOURCES column.cc
          convert.cc
          features/cell.cc
          features/encoder.cc
          features/numeric.cc
          features/sparse.cc
          features/words.cc
          formats/csv.cc
          formats/json_lines.cc
          formats/libsvm.cc
          formats/line_reader.cc
          formats/row_source.cc
          prepare.cc
  DEPENDS gradmesh::security absl::flat_hash_map Arrow::arrow_shared)
