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
          formats/media_cells.cc
          formats/media_folder.cc
          formats/npy.cc
          formats/npz.cc
          formats/numbers.cc
          formats/parquet.cc
          formats/row_source.cc
          formats/small_blocks.cc
          formats/staged_rows.cc
          formats/text_stream.cc
  DEPENDS gradmesh::prepared absl::flat_hash_map ICU::uc Parquet::parquet_shared PkgConfig::libzip)

# Decodes images and sounds, for gradmesh-prepare and for ranks.
gradmesh_library(media
  SOURCES media/augment.cc
          media/image.cc
          media/image_codecs.cc
          media/image_tensor.cc
          media/resize.cc
          media/sound.cc
  DEPENDS gradmesh::prepared PkgConfig::codecs)

gradmesh_library(media_options SOURCES media/options.cc media/processor.cc DEPENDS gradmesh::media)
target_compile_options(gradmesh_media_options PRIVATE -O1)  # For build time.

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
          features/media.cc
          features/missing_values.cc
          features/numbers.cc
          features/row_shapes.cc
          features/sparse.cc
          features/tokenizer.cc
          features/vocabulary.cc
          features/words.cc
          input_files.cc
          inputs.cc
          media_inputs.cc
          media_profile.cc
          named_files.cc
          pipeline.cc
          prepare.cc
          scratch_folder.cc
          survey.cc
  DEPENDS gradmesh::checkpoint gradmesh::columns gradmesh::formats gradmesh::media_options)
