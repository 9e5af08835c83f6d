// Loads the images that compiler.py makes, and checks launches as a driver would.
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "driver.h"

struct CUmod_st {
    CUcontext context;
    void* library;
    size_t shared_bytes;  // of all its kernels
};

struct CUfunc_st {
    CUmodule module;
    const hostcuda::Kernel* kernel;
    std::string name;
};

using namespace hostcuda;

namespace {

struct Image {
    char magic[8];
    uint64_t size;
    char library[];
};

size_t thread_local_bytes(const char* library) {
    auto header = (const ElfW(Ehdr)*)library;
    auto segments = (const ElfW(Phdr)*)(library + header->e_phoff);
    for (int i = 0; i < header->e_phnum; ++i)
        if (segments[i].p_type == PT_TLS) return segments[i].p_memsz;
    return 0;
}

bool fits(uint3 size, CUdevice_attribute x_limit) {
    int offset = 0, limit;
    for (unsigned length : {size.x, size.y, size.z}) {
        cuDeviceGetAttribute(&limit, CUdevice_attribute(x_limit + offset++), 0);
        if (length < 1 || length > unsigned(limit)) return false;
    }
    return true;
}

void launch(CUfunction function, uint3 size, uint3 block_size, size_t dynamic_bytes, const std::vector<uint64_t>& parameters) {
    CUmodule module = function->module;
    if (module->context->fault) return;
    void* shared = nullptr;
    function->kernel->touch_shared();
    dlinfo(module->library, RTLD_DI_TLS_DATA, &shared);
    std::vector<char> dynamic(dynamic_bytes);
    // Any word may be a pointer. Memory that a kernel reaches in another way is opened when it faults.
    for (uint64_t word : parameters) open_memory(module->context, word);
    module->context->fault =
        run_grid(module->context, {function->kernel, function->name.c_str(), (const char*)parameters.data(), size, block_size,
                                   (char*)shared, dynamic.data(), shared ? module->shared_bytes : 0, dynamic_bytes});
    close_memory();
}

}  // namespace

CUresult cuModuleLoadDataEx(CUmodule* module, const void* data, unsigned count, CUjit_option* options, void** values) {
    HOSTCUDA_ENTER();
    for (unsigned i = 0; i < count; ++i)
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[i] = nullptr;
    auto image = (const Image*)data;
    if (strncmp(image->magic, "HOSTCUDA", sizeof image->magic)) return CUDA_ERROR_INVALID_IMAGE;
    // The file stays open: the loader would take a second library with the same path for the first.
    int file = memfd_create("hostcuda", MFD_CLOEXEC);
    if (write(file, image->library, image->size) != ssize_t(image->size)) return CUDA_ERROR_OUT_OF_MEMORY;
    // A kernel needs this library's symbols, which Python loaded privately.
    dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
    void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) {
        fprintf(stderr, "hostcuda: %s\n", dlerror());
        return CUDA_ERROR_INVALID_IMAGE;
    }
    *module = new CUmod_st{current_context(), library, thread_local_bytes(image->library)};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    HOSTCUDA_ENTER();
    auto kernel = (const Kernel*)dlsym(module->library, (std::string("hostcuda_kernel_") + name).c_str());
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st{module, kernel, name};
    return CUDA_SUCCESS;
}

CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return context_status(); }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned dynamic_bytes, CUstream stream, void**, void** extra) {
    HOSTCUDA_ENTER();
    if (function->module->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
    if (!extra) return CUDA_ERROR_NOT_SUPPORTED;  // PyCUDA always packs the parameters
    uint3 size{grid_x, grid_y, grid_z}, block_size{block_x, block_y, block_z};
    size_t bytes = *(size_t*)extra[3];
    int most_shared;
    cuDeviceGetAttribute(&most_shared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 0);
    if (!fits(size, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X) || !fits(block_size, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X) ||
        block_x * block_y * block_z > function->kernel->most_threads || dynamic_bytes > unsigned(most_shared))
        return CUDA_ERROR_INVALID_VALUE;
    if (bytes != function->kernel->parameter_bytes || bytes > 4096) {
        fprintf(stderr, "hostcuda: %s takes %zu bytes of parameters, and got %zu\n", function->name.c_str(),
                function->kernel->parameter_bytes, bytes);
        return CUDA_ERROR_INVALID_VALUE;
    }
    std::vector<uint64_t> parameters(bytes / sizeof(uint64_t) + 1);
    memcpy(parameters.data(), extra[1], bytes);
    ++counts.launches;
    return enqueue(stream, [=] { launch(function, size, block_size, dynamic_bytes, parameters); });
}
