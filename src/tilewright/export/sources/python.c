/* The bridge to Python, which is a library of its own so that it is loaded after the interpreter. */
#include <Python.h>
#include <signal.h>

#include "generated.h"
#include "tilewright.h"

#define PUBLIC __attribute__((visibility("default")))

/* The interpreter that exported the library, with its path. It takes neither settings nor signals from the program. */
static int initialise(char *cause) {
    static const char *const folders[] = {PYTHON_PATH};
    PyConfig config;
    PyPreConfig before;
    PyPreConfig_InitIsolatedConfig(&before);
    before.utf8_mode = 1;
    PyConfig_InitIsolatedConfig(&config);
    PyStatus status = Py_PreInitialize(&before);
    if (!PyStatus_Exception(status)) status = PyConfig_SetBytesString(&config, &config.executable, PYTHON);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status))
        return snprintf(cause, CAUSE_BYTES, "cannot start %s: %s", PYTHON, status.err_msg ?: "it has exited"), 0;

    PyObject *path = PyList_New(0);
    for (size_t each = 0; each < sizeof folders / sizeof *folders; each++) {
        PyObject *folder = PyUnicode_DecodeFSDefault(folders[each]);
        PyList_Append(path, folder);
        Py_XDECREF(folder);
    }
    PySys_SetObject("path", path);
    struct sigaction interrupt; /* importing `signal` would give Ctrl-C to Python */
    sigaction(SIGINT, NULL, &interrupt);
    PyRun_SimpleString("import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)");
    sigaction(SIGINT, &interrupt, NULL);
    PyEval_SaveThread();
    return 1;
}

/* The address of the function in server.py, or else null and the cause. */
PUBLIC void *tilewright_python_start(char *cause) {
    if (!Py_IsInitialized() && !initialise(cause)) return NULL;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *server = PyImport_ImportModule("tilewright.export.server");
    PyObject *address = server ? PyObject_CallMethod(server, "address", "s", TILEWRIGHT_VERSION) : NULL;
    void *function = address ? PyLong_AsVoidPtr(address) : NULL;
    if (!function) {
        PyObject *kind, *error, *traceback;
        PyErr_Fetch(&kind, &error, &traceback);
        PyObject *text = PyObject_Str(error);
        snprintf(cause, CAUSE_BYTES, "Python cannot load Tilewright: %s", (text ? PyUnicode_AsUTF8(text) : NULL) ?: "?");
        PyErr_Clear();
    }
    PyGILState_Release(state);
    return function;
}

PUBLIC _Bool tilewright_python_is_alive(void) { return Py_IsInitialized(); }
