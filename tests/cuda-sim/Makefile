# Builds the stand-in for the CUDA driver. Run from the project's root.
OUT := target/cuda-sim
SIM := tests/cuda-sim
CXXFLAGS := -std=c++20 -O2 -fPIC -fvisibility=hidden -fno-strict-aliasing -ffp-contract=off \
	-mavx2 -mf16c -Wall -Wextra -Werror -Wno-unknown-pragmas -Wno-maybe-uninitialized
SANITIZE := -fsanitize=alignment,bounds -fno-sanitize-recover=all
OBJECTS := $(patsubst kernels/%.cu,$(OUT)/%.o,$(filter-out kernels/all.cu,$(wildcard kernels/*.cu)))
HEADERS := $(wildcard kernels/*.cuh $(SIM)/*.h)

$(OUT)/libcuda.so.1: $(OBJECTS) $(OUT)/driver.o $(OUT)/record.o $(OUT)/streams.o $(OUT)/threads.o
	$(CXX) -shared $(SANITIZE) $^ -o $@

$(OUT)/%.o: kernels/%.cu $(HEADERS) | $(OUT)
	$(CXX) $(CXXFLAGS) $(SANITIZE) -include $(SIM)/shim.h -x c++ -c $< -o $@

$(OUT)/%.o: $(SIM)/%.cpp $(HEADERS) | $(OUT)
	$(CXX) $(CXXFLAGS) -c $< -o $@

$(OUT):
	mkdir -p $@
