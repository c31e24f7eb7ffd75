set(messages
  rules layers media optimizer job data program operators model plan metrics checkpoint task accounts
  coordinator cluster tensorboard prepared_data)
set(services coordinator cluster)

set(protos ${messages})
list(TRANSFORM protos REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/gradmesh/v1/\\1.proto")
set(service_protos ${services})
list(TRANSFORM service_protos REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/gradmesh/v1/\\1.proto")

# generate(VARIABLE NAMES ... SUFFIXES ... DIRECTORY ... ARGUMENTS ...) runs protoc, and lists what it writes.
function(generate variable)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "DIRECTORY" "NAMES;SUFFIXES;ARGUMENTS")
  foreach(name IN LISTS arg_NAMES)
    foreach(suffix IN LISTS arg_SUFFIXES)
      list(APPEND outputs ${arg_DIRECTORY}/gradmesh/v1/${name}${suffix})
    endforeach()
  endforeach()
  add_custom_command(OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${arg_ARGUMENTS}
    DEPENDS ${protos} COMMENT "Generating ${variable}" VERBATIM)
  set(${variable} ${outputs} PARENT_SCOPE)
endfunction()

set(cpp ${CMAKE_CURRENT_BINARY_DIR})
set(python ${PROJECT_SOURCE_DIR}/client/python)
generate(message_sources NAMES ${messages} SUFFIXES .pb.h .pb.cc DIRECTORY ${cpp}
  ARGUMENTS --cpp_out=${cpp} ${protos})
generate(service_sources NAMES ${services} SUFFIXES .grpc.pb.h .grpc.pb.cc DIRECTORY ${cpp}
  ARGUMENTS --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> --grpc_out=${cpp}
            ${service_protos})
generate(python_sources NAMES ${messages} SUFFIXES _pb2.py _pb2.pyi DIRECTORY ${python}
  ARGUMENTS --python_out=${python} --pyi_out=${python} ${protos})

# The Python exporter reads the operator registry from its own package.
configure_file(operators.txtpb ${python}/gradmesh/v1/operators.txtpb COPYONLY)

add_custom_target(generated_sources ALL
  DEPENDS ${message_sources} ${service_sources} ${python_sources})
add_dependencies(programs generated_sources)

gradmesh_library(messages SOURCES ${message_sources} DEPENDS protobuf::libprotobuf)
gradmesh_library(services SOURCES ${service_sources} DEPENDS gradmesh::messages gRPC::grpc++)
target_include_directories(gradmesh_messages SYSTEM PUBLIC ${cpp})
foreach(target gradmesh_messages gradmesh_services)
  add_dependencies(${target} generated_sources)
  # Generated code is on no hot path, and compiles much faster this way.
  target_compile_options(${target} PRIVATE -O1 -w)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)  # Its files repeat private names.
endforeach()

# As objects, since nothing refers to them and a library's would be left out.
set(health grpc/health/v1/health)
add_custom_command(OUTPUT ${cpp}/${health}.pb.h ${cpp}/${health}.pb.cc
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${cpp} ${health}.proto
  DEPENDS ${health}.proto VERBATIM)
add_library(gradmesh_health OBJECT ${cpp}/${health}.pb.cc)
target_include_directories(gradmesh_health PRIVATE ${cpp})
target_link_libraries(gradmesh_health PUBLIC protobuf::libprotobuf)
