// The ELF linker, in process.

#include "lld/Common/Driver.h"
#include "llvm/Support/raw_ostream.h"
#include "mlir-c/Support.h"

LLD_HAS_DRIVER(elf)

extern "C" bool sateenLink(const char **arguments, size_t count, MlirStringCallback report,
                           void *messages) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  lld::Result result = lld::lldMain({arguments, count}, stream, stream, {{lld::Gnu, &lld::elf::link}});
  report({text.data(), text.size()}, messages);
  return result.retCode == 0 && result.canRunAgain;
}
