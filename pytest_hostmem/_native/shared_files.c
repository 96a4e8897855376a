#include "shared_files.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static const char TORCHS[] = "/dev/shm/torch_";

static bool is_torchs(int descriptor) {
    char link[32], start[sizeof TORCHS - 1];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, start, sizeof start) == sizeof start && memcmp(start, TORCHS, sizeof start) == 0;
}

bool file_ends_with_its_users(int descriptor) {
    struct stat file;
    struct statfs system;
    int error = errno;
    bool does = fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode) &&
                (file.st_nlink == 0 || is_torchs(descriptor)) && fstatfs(descriptor, &system) == 0 &&
                system.f_type == TMPFS_MAGIC;
    errno = error;
    return does;
}
