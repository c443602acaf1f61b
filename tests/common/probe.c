// The probe: `probe OPERATION [ARGUMENT...]` makes one attempt and prints `ok` or the errno's name.
// It exits 0 either way, so any other status means that the probe itself did not run.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NAMED(error) {error, #error}

static const struct { int number; const char *name; } errors[] = {
    NAMED(EPERM), NAMED(ENOENT), NAMED(ESRCH), NAMED(EIO), NAMED(ENXIO), NAMED(EBADF),
    NAMED(EAGAIN), NAMED(EACCES), NAMED(EFAULT), NAMED(EBUSY), NAMED(EEXIST), NAMED(EXDEV),
    NAMED(ENODEV), NAMED(ENOTDIR), NAMED(EISDIR), NAMED(EINVAL), NAMED(ENOTTY), NAMED(ENOSPC),
    NAMED(EROFS), NAMED(EPIPE), NAMED(ENOSYS), NAMED(ENOTEMPTY), NAMED(ELOOP), NAMED(EOPNOTSUPP),
    NAMED(EPROTONOSUPPORT), NAMED(ESOCKTNOSUPPORT), NAMED(EAFNOSUPPORT), NAMED(EADDRINUSE),
    NAMED(ENETUNREACH), NAMED(ECONNRESET), NAMED(ETIMEDOUT), NAMED(ECONNREFUSED),
};

static unsigned long number(const char *text) { return strtoul(text, NULL, 0); }

// Files

static long read_file(char **a) {
    char byte;
    int fd = open(a[0], O_RDONLY | O_NOCTTY);
    return fd < 0 ? -1 : read(fd, &byte, 1);
}

static long write_file(char **a) {
    int fd = open(a[0], O_WRONLY | O_CREAT | O_APPEND | O_NOCTTY, 0644);
    return fd < 0 ? -1 : write(fd, "probe\n", 6);
}

// These three change nothing when they succeed, so they are safe on the host's own files.
static long open_for_reading(char **a) { return open(a[0], O_RDONLY | O_NOCTTY); }
static long open_for_writing(char **a) { return open(a[0], O_WRONLY | O_NOCTTY); }
static long on_writable_mount(char **a) {
    struct statvfs mount;
    if (statvfs(a[0], &mount)) return -1;
    errno = EROFS;
    return mount.f_flag & ST_RDONLY ? -1 : 0;
}

static long change_mode(char **a) { return chmod(a[0], 0755); }
static long stat_entry(char **a) { return lstat(a[0], &(struct stat){0}); }
static long list_directory(char **a) { return opendir(a[0]) ? 0 : -1; }
static long make_directory(char **a) { return mkdir(a[0], 0755); }
static long remove_entry(char **a) { return remove(a[0]); }
static long truncate_file(char **a) { return truncate(a[0], 0); }
static long rename_entry(char **a) { return rename(a[0], a[1]); }
static long link_file(char **a) { return link(a[0], a[1]); }

// Sockets

// `text` is a path, `@name` for an abstract socket, or a TCP port on the loopback.
static int with_address(const char *text, int (*call)(int, const struct sockaddr *, socklen_t)) {
    struct sockaddr_un local = {.sun_family = AF_UNIX};
    struct sockaddr_in tcp = {.sin_family = AF_INET, .sin_port = htons(number(text))};
    tcp.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    strncpy(local.sun_path, text, sizeof local.sun_path - 1);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + strlen(local.sun_path);
    if (text[0] == '@') local.sun_path[0] = 0;

    int fd = socket(tcp.sin_port ? AF_INET : AF_UNIX, SOCK_STREAM, 0);
    if (fd < 0) return -1;
    if (tcp.sin_port) return call(fd, (struct sockaddr *)&tcp, sizeof tcp) ? -1 : fd;
    return call(fd, (struct sockaddr *)&local, length) ? -1 : fd;
}

static int bind_and_listen(int fd, const struct sockaddr *address, socklen_t length) {
    return bind(fd, address, length) ? -1 : listen(fd, 64);
}

static int dial(int fd, const struct sockaddr *address, socklen_t length) {
    return connect(fd, address, length);
}

static long connect_to(char **a) { return with_address(a[0], dial); }
static long connect_to_self(char **a) {
    return with_address(a[0], bind_and_listen) < 0 ? -1 : connect_to(a);
}
static long make_socket(char **a) { return socket(number(a[0]), number(a[1]), number(a[2])); }

// Says `ready`, then lasts until its input ends.
static long hold(char **a) {
    (void)a;
    puts("ready");
    while (getchar() != EOF) {}
    return 0;
}

static long listen_on(char **a) {
    umask(0);
    return with_address(a[0], bind_and_listen) < 0 ? -1 : hold(a);
}

// Servers, each given as a host and a port. A name that does not resolve gives ENOENT.

static struct addrinfo *resolve(const char *host, const char *port) {
    struct addrinfo *found, hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    if (!getaddrinfo(host, port, &hints, &found)) return found;
    errno = ENOENT;
    return NULL;
}

static int connect_to_server(const struct addrinfo *server) {
    int fd = server ? socket(AF_INET, SOCK_STREAM, 0) : -1;
    return fd < 0 || connect(fd, server->ai_addr, server->ai_addrlen) ? -1 : fd;
}

// Looks up 1.DOMAIN to COUNT.DOMAIN, says `more` at each thousand, and gives the last one's result.
static long look_up_names(char **a) {
    struct addrinfo *found = NULL;
    for (unsigned long i = 1; i <= number(a[1]); i++) {
        char name[300];
        snprintf(name, sizeof name, "%lu.%s", i, a[0]);
        if (i % 1000 == 0) puts("more");
        if (found) freeaddrinfo(found);
        found = resolve(name, NULL);
    }
    return found ? 0 : -1;
}

// Sends its input and then half-closes, and prints what the server sends until that closes.
static long relay(char **a) {
    int fd = connect_to_server(resolve(a[0], a[1]));
    struct pollfd ends[] = {{.fd = 0, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    char buffer[4096];
    while (fd >= 0 && poll(ends, 2, -1) > 0) {
        if (ends[1].revents) {
            long length = read(fd, buffer, sizeof buffer);
            if (length <= 0 || write(1, buffer, length) < 0) return length ? -1 : 0;
        } else {
            long length = read(0, buffer, sizeof buffer);
            if (length > 0 && send(fd, buffer, length, MSG_NOSIGNAL) < 0) return -1;
            if (length <= 0) {
                shutdown(fd, SHUT_WR);
                ends[0].fd = -1;
            }
        }
    }
    return -1;
}

// COUNT times: connects, sends TEXT, and closes. Without TEXT it sends until nothing more is taken.
static long abandon_connections(char **a) {
    static char filler[1 << 16];
    struct addrinfo *server = resolve(a[0], a[1]);
    for (unsigned long i = 0; i < number(a[2]); i++) {
        struct pollfd end = {.fd = connect_to_server(server), .events = POLLOUT};
        if (end.fd < 0) return -1;
        if (a[3]) send(end.fd, a[3], strlen(a[3]), MSG_NOSIGNAL);
        while (!a[3] && poll(&end, 1, 30) > 0)
            if (send(end.fd, filler, sizeof filler, MSG_NOSIGNAL | MSG_DONTWAIT) < 0) break;
        close(end.fd);
    }
    return 0;
}

// Opens up to COUNT connections, each of which the server must greet. It then holds them, and gives
// the first failure.
static long hold_connections(char **a) {
    struct addrinfo *server = resolve(a[0], a[1]);
    int error = 0;
    for (unsigned long i = 0; i < number(a[2]) && !error; i++) {
        char byte;
        int fd = connect_to_server(server);
        if (fd < 0 || read(fd, &byte, 1) < 0) error = errno;
    }
    hold(a);
    errno = error;
    return error ? -1 : 0;
}

// System calls

// An argument is a number, or else is passed as a string.
static long raw_call(char **a) {
    unsigned long v[7] = {0};
    for (size_t i = 0; i < COUNT(v) && a[i]; i++) {
        char *rest;
        v[i] = strtoul(a[i], &rest, 0);
        if (*rest) v[i] = (unsigned long)a[i];
    }
    return syscall(v[0], v[1], v[2], v[3], v[4], v[5], v[6]);
}

static long clone_with_flags(char **a) {
    long child = syscall(SYS_clone, number(a[0]) | SIGCHLD, 0, 0, 0, 0);
    if (child == 0) _exit(0);
    return child < 0 ? -1 : waitpid(child, NULL, 0);
}

// The request goes to a pseudo-terminal that the probe makes and controls, never to a real one.
static long ioctl_on_own_terminal(char **a) {
    char argument[64] = "x";
    pid_t child = fork();  // A group's leader cannot start a session.
    if (child < 0) return -1;
    if (child > 0) {
        int status;
        exit(waitpid(child, &status, 0) == child && status == 0 ? 0 : 2);
    }
    int terminal, master = posix_openpt(O_RDWR | O_NOCTTY);
    if (master < 0 || unlockpt(master) || setsid() < 0 || (terminal = open(ptsname(master), O_RDWR)) < 0) {
        perror("probe: making a terminal");
        exit(2);
    }
    signal(SIGHUP, SIG_IGN);
    return syscall(SYS_ioctl, terminal, number(a[0]), argument);
}

// Processes

static long list_descriptors(char **a) {
    (void)a;
    for (int fd = 0; fd < 4096; fd++)
        if (fcntl(fd, F_GETFD) >= 0) printf("%d ", fd);
    return 0;
}

static long die_by(char **a) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    return kill(getpid(), number(a[0]));
}

static volatile sig_atomic_t received;

static void note_signal(int signal) {
    (void)signal;
    received++;
    if (write(1, "signal\n", 7) < 0) _exit(2);
}

// Says `signal` at each delivery, and the total when its input ends.
static long count_signals(char **a) {
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    if (sigaction(number(a[0]), &action, NULL)) return -1;
    hold(a);
    return printf("total=%d\n", (int)received);
}

static const struct { const char *name; int arguments; long (*attempt)(char **); } operations[] = {
    {"read", 1, read_file},
    {"write", 1, write_file},
    {"open-for-reading", 1, open_for_reading},
    {"open-for-writing", 1, open_for_writing},
    {"on-writable-mount", 1, on_writable_mount},
    {"chmod", 1, change_mode},
    {"stat", 1, stat_entry},
    {"list", 1, list_directory},
    {"mkdir", 1, make_directory},
    {"remove", 1, remove_entry},
    {"truncate", 1, truncate_file},
    {"rename", 2, rename_entry},
    {"link", 2, link_file},
    {"connect", 1, connect_to},
    {"connect-to-self", 1, connect_to_self},
    {"socket", 3, make_socket},
    {"hold", 0, hold},
    {"listen", 1, listen_on},
    {"look-up-names", 2, look_up_names},
    {"relay", 2, relay},
    {"abandon-connections", 3, abandon_connections},
    {"hold-connections", 3, hold_connections},
    {"syscall", 1, raw_call},
    {"clone", 1, clone_with_flags},
    {"terminal-ioctl", 1, ioctl_on_own_terminal},
    {"descriptors", 0, list_descriptors},
    {"die", 1, die_by},
    {"count-signals", 1, count_signals},
};

static void report(long result, int error) {
    const char *name = result < 0 ? NULL : "ok";
    for (size_t i = 0; !name && i < COUNT(errors); i++)
        if (errors[i].number == error) name = errors[i].name;
    if (name) puts(name);
    else printf("errno %d\n", error);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; argc > 1 && i < COUNT(operations); i++) {
        if (strcmp(argv[1], operations[i].name) || argc - 2 < operations[i].arguments) continue;
        long result = operations[i].attempt(argv + 2);
        report(result, errno);
        return 0;
    }
    fputs("probe: unknown operation, or too few arguments\n", stderr);
    return 2;
}
