gradmesh_library(formats
  SOURCES formats/arrow_cells.cc
          formats/cell.cc
          formats/column_names.cc
          formats/csv.cc
          formats/csv_header.cc
          formats/csv_layout.cc
          formats/decimal_mark.cc
          formats/decoder.cc
          formats/json_lines.cc
          formats/libsvm.cc
          formats/npy.cc
          formats/npz.cc
          formats/numbers.cc
          formats/parquet.cc
          formats/row_source.cc
          formats/staged_rows.cc
          formats/text_stream.cc
  DEPENDS gradmesh::job absl::flat_hash_map ICU::uc Parquet::parquet_shared PkgConfig::libzip)

# Prepared data, as ranks read it.
gradmesh_library(columns
  SOURCES checked_file.cc
          column.cc
          guarded_mapping.cc
          local_chunks.cc
          prepared_files.cc
          prepared_folder.cc
  DEPENDS gradmesh::prepared PkgConfig::xxhash)

gradmesh_library(rekeying SOURCES rekeying.cc DEPENDS gradmesh::checkpoint gradmesh::columns)

gradmesh_library(data
  SOURCES cache.cc
          convert.cc
          extract.cc
          padded_ids.cc
          feature_uses.cc
          features/class_numbers.cc
          features/encoder.cc
          features/feature_set.cc
          features/masked_labels.cc
          features/missing_values.cc
          features/numbers.cc
          features/row_shapes.cc
          features/sparse.cc
          features/tokenizer.cc
          features/vocabulary.cc
          features/words.cc
          input_files.cc
          pipeline.cc
          prepare.cc
          scratch_folder.cc
          survey.cc
  DEPENDS gradmesh::checkpoint gradmesh::columns gradmesh::formats)
