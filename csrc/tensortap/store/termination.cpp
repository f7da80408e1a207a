#include "tensortap/store/termination.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

namespace tensortap::detail {
namespace {

constexpr std::array ending_signals{SIGTERM, SIGINT, SIGHUP};

// A signal handler may not take a lock, so it leaves the flushing to a thread. Each process has its
// own State, which is never destroyed, since a handler may run at any time.
struct State {
  const State* of_parent = nullptr;  // Without this, a leak checker would report it in the child.
  const pid_t process = getpid();
  std::mutex lifetime;  // It is held while the thread is started or stopped.
  std::mutex mutex;     // It guards `flushes`.
  std::list<std::function<void()>> flushes;
  std::thread thread;
  sem_t wake{};
  std::atomic<bool> is_listening = false;
  std::atomic<int> requested = 0;
  std::atomic<int> served = 0;
  std::atomic<int> fatal_signal = 0;
};

std::atomic<State*> current = nullptr;
std::array<struct sigaction, NSIG> earlier_actions{};
bool has_handled_sigterm = false;
std::terminate_handler earlier_terminate = nullptr;

// A forked child has none of its parent's writers.
State* state_of_this_process() {
  State* state = current;
  return state != nullptr && state->process == getpid() ? state : nullptr;
}

void flush_all() {
  State* state = state_of_this_process();
  if (state == nullptr) return;
  const std::scoped_lock lock(state->mutex);
  for (const auto& flush : state->flushes) flush();
}

void die_of(int signal) {
  std::signal(signal, SIG_DFL);
  kill(getpid(), signal);
}

void on_signal(int signal, siginfo_t* info, void* context);

bool is_ours(int signal) {
  struct sigaction now{};
  return sigaction(signal, nullptr, &now) == 0 && now.sa_sigaction == on_signal;
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const struct sigaction& earlier = earlier_actions[signal];
  // A later handler may pass the signal on to us, and it decides whether the process ends.
  const bool is_fatal = earlier.sa_handler == SIG_DFL && is_ours(signal);
  if (State* state = state_of_this_process(); state != nullptr && state->is_listening) {
    if (is_fatal) state->fatal_signal = signal;
    const int request = ++state->requested;
    sem_post(&state->wake);
    // The signal may have interrupted code that holds a lock which the writer needs, such as
    // malloc's. So after half a second the program goes on, and the thread ends it when it is done.
    for (int waited = 0; waited < 500 && state->served < request; ++waited) poll(nullptr, 0, 1);
    if (is_fatal && state->served >= request) die_of(signal);
  } else if (is_fatal) {
    die_of(signal);
  }
  errno = saved_errno;
  if (earlier.sa_handler == SIG_DFL) return;
  (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(signal, info, context)
                                       : earlier.sa_handler(signal);
}

void serve(State& state) {
  block_signals();
  for (bool goes_on = true; goes_on;) {
    if (sem_wait(&state.wake) != 0) continue;
    goes_on = state.is_listening;
    const int request = state.requested;
    flush_all();
    if (const int signal = state.fatal_signal.exchange(0)) die_of(signal);
    state.served = request;
  }
}

void install_in_front_of(struct sigaction action, int signal) {
  earlier_actions[signal] = action;
  action.sa_flags |= SA_SIGINFO | (action.sa_handler == SIG_DFL ? SA_RESTART : 0);
  action.sa_sigaction = on_signal;
  sigaction(signal, &action, nullptr);
}

// Python's `signal.signal` sets neither flag. Its `faulthandler`, which passes signals on, does.
bool is_from_signal_module(const struct sigaction& action) {
  static const void* const in_python = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  Dl_info python{};
  Dl_info handler{};
  return (action.sa_flags & (SA_RESTART | SA_SIGINFO)) == 0 && action.sa_handler != SIG_IGN &&
         in_python != nullptr && dladdr(in_python, &python) != 0 &&
         dladdr(reinterpret_cast<void*>(action.sa_handler), &handler) != 0 &&
         handler.dli_fbase == python.dli_fbase;
}

void install_handlers() {
  // The program may hold these two by now, so they are never removed.
  [[maybe_unused]] static const int once = [] {
    earlier_terminate = std::set_terminate([] {
      flush_all();
      earlier_terminate();
    });
    return std::atexit(flush_all);
  }();
  for (const int signal : ending_signals) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    const bool is_default = action.sa_handler == SIG_DFL;
    // A program that handles Ctrl-C or a hang-up usually goes on. A handler that has replaced ours
    // may call ours, which must then not call it in turn.
    const bool is_chained = signal == SIGTERM && action.sa_handler != SIG_IGN &&
                            !std::exchange(has_handled_sigterm, true);
    if (is_default || is_chained) install_in_front_of(action, signal);
  }
}

void remove_handlers() {
  for (const int signal : ending_signals) {
    if (!is_ours(signal)) continue;
    sigaction(signal, &earlier_actions[signal], nullptr);
    if (signal == SIGTERM) has_handled_sigterm = false;
  }
}

}  // namespace

void renew_sigterm_handler() {
  State* state = current;
  if (state == nullptr || is_ours(SIGTERM) || state != state_of_this_process()) return;
  const std::scoped_lock lock(state->lifetime);
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  if (state->is_listening && (action.sa_handler == SIG_DFL || is_from_signal_module(action))) {
    install_in_front_of(action, SIGTERM);
  }
}

void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

FlushAtTermination::FlushAtTermination(std::function<void()> flush) {
  if (State* seen = current; seen == nullptr || seen->process != getpid()) {
    auto* fresh = new State;
    fresh->of_parent = seen;
    sem_init(&fresh->wake, 0, 0);
    if (!current.compare_exchange_strong(seen, fresh)) delete fresh;
  }
  State& state = *current;
  const std::scoped_lock lock(state.lifetime, state.mutex);
  if (state.flushes.empty()) {
    state.is_listening = true;
    state.thread = std::thread(serve, std::ref(state));
    install_handlers();
  }
  place_ = state.flushes.insert(state.flushes.end(), std::move(flush));
}

FlushAtTermination::~FlushAtTermination() {
  State& state = *current;
  const std::scoped_lock lifetime(state.lifetime);
  {
    const std::scoped_lock lock(state.mutex);
    state.flushes.erase(place_);
    if (!state.flushes.empty()) return;
  }
  remove_handlers();
  state.is_listening = false;
  sem_post(&state.wake);
  state.thread.join();
}

}  // namespace tensortap::detail
