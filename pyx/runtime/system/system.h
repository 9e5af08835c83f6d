// Picks the operating system's header. Each defines all that system.pxd declares.
#pragma once
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32)
#include "system/win32.h"
#elif defined(__APPLE__)
#include "system/macos.h"
#elif defined(__linux__) && !defined(CONVDROP_PLAIN_POSIX)
#include "system/linux.h"
#else
#include "system/plain_posix.h"
#endif
