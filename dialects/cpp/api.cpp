// What MLIR's C API lacks: registering passes by name, remarks, and parsing a named module.

#include "mlir/CAPI/IR.h"
#include "mlir/CAPI/Pass.h"
#include "mlir/CAPI/Support.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassRegistry.h"

extern "C" void sateenRegisterPass(MlirPass (*create)(const void *), const void *definition) {
  mlir::registerPass([=] { return std::unique_ptr<mlir::Pass>(unwrap(create(definition))); });
}

extern "C" void sateenRegisterPipeline(MlirStringRef name, MlirStringRef summary, MlirStringRef passes) {
  // The registry keeps references to `name` and `summary`, which are static.
  mlir::registerPassPipeline(
      unwrap(name), unwrap(summary),
      [passes = unwrap(passes).str()](mlir::OpPassManager &manager, llvm::StringRef options, auto fail) {
        return options.empty() ? mlir::parsePassPipeline(passes, manager) : fail("this pipeline takes no options");
      },
      [](auto) {});
}

extern "C" void sateenEmitRemark(MlirLocation location, MlirStringRef message) {
  mlir::emitRemark(unwrap(location), unwrap(message));
}

extern "C" void sateenQuietDiagnostics(MlirContext context) { unwrap(context)->printOpOnDiagnostic(false); }

extern "C" MlirOperation sateenParse(MlirContext context, MlirStringRef text, MlirStringRef name) {
  auto module = mlir::parseSourceString<mlir::ModuleOp>(unwrap(text), unwrap(context), unwrap(name));
  return wrap(module.release().getOperation());
}
