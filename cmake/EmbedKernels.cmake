# A script for `cmake -P`. It writes OUTPUT, a C++ file that holds the text of each of FILES, which
# are named relative to ROOT. NVRTC compiles that text on the user's machine.

set(entries "")
foreach(name IN LISTS FILES)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "    {\"${name}\", R\"source(${text})source\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"tensortap/stats/cuda/compiler.h\"

namespace tensortap::detail::cuda {

static constexpr SourceFile files[] = {
${entries}};

std::span<const SourceFile> kernel_sources() { return files; }

}
")
