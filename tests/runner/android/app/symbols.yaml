# What the crate may use of Android beyond what Rust's standard library uses. The stand-in NDK has nothing else.
# Before you add a name, see in bionic's libc.map.txt, libm.map.txt or libdl.map.txt that arm64 has it at API level 30.
libc.so: >
  flock gmtime_r isatty localtime_r renameat sem_init sem_post sem_wait sigemptyset strftime time
libm.so: >
  cos cosf exp exp2 exp2f expf expm1 expm1f fmod fmodf log log10 log10f log1p log1pf log2 log2f logf pow powf sin
  sincos sincosf sinf tan tanf tanh tanhf
libdl.so: >
  dladdr dlclose dlerror dlopen dlsym
liblog.so: ""
libunwind.a: >
  _Unwind_Backtrace _Unwind_DeleteException _Unwind_FindEnclosingFunction _Unwind_GetCFA _Unwind_GetDataRelBase
  _Unwind_GetIP _Unwind_GetIPInfo _Unwind_GetLanguageSpecificData _Unwind_GetRegionStart _Unwind_GetTextRelBase
  _Unwind_RaiseException _Unwind_Resume _Unwind_SetGR _Unwind_SetIP
