/* For LD_PRELOAD: every file lock fails with the errno ERROR, also those that SQLite takes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>

int flock(int file, int operation) {
  errno = ERROR;
  return -1;
}

#define WITHOUT_LOCKS(name)                                                    \
  int name(int file, int command, ...) {                                       \
    va_list rest;                                                              \
    va_start(rest, command);                                                   \
    void *argument = va_arg(rest, void *);                                     \
    va_end(rest);                                                              \
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW)       \
      return flock(file, 0);                                                   \
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, command, argument); \
  }

WITHOUT_LOCKS(fcntl)
WITHOUT_LOCKS(fcntl64)
