twinfuse_test(io SOURCES tensor_file_test.cpp LINKS twinfuse_io)
