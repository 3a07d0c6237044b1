// Starts a compiled kernel through NVIDIA's driver. One function serves all; see driver.py.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stdint.h>

enum { RANK = 4, MOST_CELLS = 512, MOST_MAPS = 16, PROMOTE_128_BYTES = 2 };

// What is fixed when a kernel is built. The parameters follow it, each 0 or 1 and a Map.
typedef struct { int64_t function, device, threads, shared, parameters; } Kernel;
typedef struct { int64_t type, element_size, swizzle, box[RANK]; } Map;

static int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, void *, void **, void **);
static int (*cuTensorMapEncodeTiled)(void *, int, uint32_t, void *, uint64_t *, uint64_t *,
                                     uint32_t *, uint32_t *, int, int, int, int);
static int (*cuMemsetD8Async)(uint64_t, unsigned char, size_t, void *);
static int (*cuCtxGetCurrent)(void **), (*cuCtxSetCurrent)(void *);
static int (*cuDevicePrimaryCtxRetain)(void **, int);
static int (*cuGetErrorString)(int, const char **), (*cuDriverGetVersion)(int *);
static int driver_version;

static PyObject *outcome(int error) {
  const char *text = "unknown error";
  if (!error) Py_RETURN_NONE;
  cuGetErrorString(error, &text);
  return PyErr_Format(PyExc_RuntimeError, "compile_attn could not start a kernel: %s", text);
}

// A new thread, such as autograd's, has no context until something sets one.
static int ensure_context(int device) {
  void *context = NULL;
  int error = cuCtxGetCurrent(&context);
  if (error || context) return error;
  error = cuDevicePrimaryCtxRetain(&context, device);
  return error ? error : cuCtxSetCurrent(context);
}

// `cells` are the address, the sizes and the strides. The driver counts from the innermost.
static int encode(uint64_t *target, const Map *map, const int64_t *cells) {
  uint64_t sizes[RANK], strides[RANK], span = 1;
  uint32_t box[RANK], steps[RANK];
  for (int n = 0; n < RANK; n++) {
    sizes[n] = cells[RANK - n];
    strides[n] = cells[2 * RANK - n] * map->element_size;
    box[n] = map->box[RANK - 1 - n];
    steps[n] = 1;
    span += (sizes[n] - 1) * strides[n];
  }
  int error = cuTensorMapEncodeTiled(target, map->type, RANK, (void *)cells[0], sizes, strides + 1,
                                     box, steps, 0, map->swizzle, PROMOTE_128_BYTES, 0);
  // Drivers up to 13.1 set a bit that is unsafe for small tensors. Triton and CUTLASS clear it too.
  if (driver_version <= 13010 && span < 128 * 1024) target[1] &= ~(1ull << 21);
  return error;
}

// launch(kernel: bytes, programs, stream, *cells). A parameter of 32 bits is a cell's low half.
static PyObject *launch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  _Alignas(128) uint64_t maps[MOST_MAPS][16];
  int64_t cells[MOST_CELLS];
  void *parameters[MOST_CELLS];
  for (Py_ssize_t n = 1; n < count; n++) cells[n] = PyLong_AsLongLong(args[n]);
  if (PyErr_Occurred()) return NULL;
  const Kernel *kernel = (const Kernel *)PyBytes_AS_STRING(args[0]);
  const int64_t *form = (const int64_t *)(kernel + 1);
  int64_t *cell = cells + 3;
  int error = ensure_context(kernel->device), used = 0, mapped = 0;
  for (int n = 0; n < kernel->parameters && !error; n++) {
    if (*form++) {  // A TMA descriptor, which its sizes and strides then follow.
      error = encode(maps[mapped], (const Map *)form, cell++);
      parameters[used++] = maps[mapped++];
      form += sizeof(Map) / sizeof(*form);
      for (int m = 0; m < 2 * RANK; m++) parameters[used++] = cell++;
    } else {
      parameters[used++] = cell++;
    }
  }
  if (!error && cells[1]) {
    Py_BEGIN_ALLOW_THREADS
    error = cuLaunchKernel((void *)kernel->function, cells[1], 1, 1, kernel->threads, 1, 1,
                           kernel->shared, (void *)cells[2], parameters, NULL);
    Py_END_ALLOW_THREADS
  }
  return outcome(error);
}

// zero(device, stream, address, bytes)
static PyObject *zero(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  int64_t cells[4];
  for (int n = 0; n < 4; n++) cells[n] = PyLong_AsLongLong(args[n]);
  if (PyErr_Occurred()) return NULL;
  int error = ensure_context(cells[0]);
  if (!error && cells[3]) {
    Py_BEGIN_ALLOW_THREADS
    error = cuMemsetD8Async(cells[2], 0, cells[3], (void *)cells[1]);
    Py_END_ALLOW_THREADS
  }
  return outcome(error);
}

static PyMethodDef functions[] = {
    {"launch", (PyCFunction)launch, METH_FASTCALL}, {"zero", (PyCFunction)zero, METH_FASTCALL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "compile_attn_driver", NULL, -1, functions};

#define FIND(name) \
  if (!(*(void **)&name = dlsym(library, #name))) return PyErr_Format(PyExc_ImportError, "no " #name)

PyMODINIT_FUNC PyInit_compile_attn_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return PyErr_Format(PyExc_ImportError, "%s", dlerror());
  FIND(cuLaunchKernel);
  FIND(cuTensorMapEncodeTiled);
  FIND(cuMemsetD8Async);
  FIND(cuCtxGetCurrent);
  FIND(cuCtxSetCurrent);
  FIND(cuDevicePrimaryCtxRetain);
  FIND(cuGetErrorString);
  FIND(cuDriverGetVersion);
  cuDriverGetVersion(&driver_version);
  return PyModule_Create(&definition);
}
