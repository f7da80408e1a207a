tensortap_library(store
  answers.cpp bucket.cpp chunk.cpp codec.cpp column_segment.cpp crc32c.cpp file_system.cpp
  findings.cpp frame.cpp layout.cpp log_writer.cpp merging.cpp pieces.cpp records.cpp row_segment.cpp
  run_reader.cpp segment.cpp
  segment_folder.cpp segment_index.cpp segment_writer.cpp source.cpp spool.cpp step_table.cpp
  table_cells.cpp table_reader.cpp tensor_reader.cpp termination.cpp worker_log.cpp writer.cpp
  smdebug/folder.cpp smdebug/json_files.cpp smdebug/names.cpp smdebug/steps.cpp
  tensorboard/events.cpp tensorboard/export.cpp tensorboard/live_export.cpp)
tensortap_add_zstd(tensortap_store)
tensortap_add_proto(tensortap_store run)
tensortap_add_proto(tensortap_store smdebug)
tensortap_add_proto(tensortap_store tensorboard)
target_compile_definitions(tensortap_store PRIVATE TENSORTAP_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensortap_store
  PUBLIC tensortap_stats Threads::Threads PRIVATE $<BUILD_INTERFACE:tensortap_json> ${CMAKE_DL_LIBS})
