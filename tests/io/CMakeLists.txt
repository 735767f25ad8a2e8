twinfuse_test(io SOURCES atomic_file_test.cpp limits_test.cpp tensor_file_test.cpp LINKS twinfuse_io)
