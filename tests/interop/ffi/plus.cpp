// The header from C++: lambdas, exceptions, and a static destructor that outlives Python.
#include <tensorkiln.h>

#include <string>
#include <vector>

namespace {

using Words = std::vector<std::string>;

struct Kept {
    KilnValue value = kiln_none();
    ~Kept() { kiln_release(value); }
} kept;

KilnValue init() {
    kiln_define("plus.words", "list[str]", [](void *, const KilnValue *args, size_t) {
        auto words = new Words;
        for (size_t i = 0; i < args[0].size; i++) words->push_back(args[0].as.items[i].as.text);
        return kiln_object("plus.Words", words, [](void *it) { delete static_cast<Words *>(it); });
    });
    kiln_define("plus.at", "plus.Words, int", [](void *, const KilnValue *args, size_t) {
        return kiln_string(static_cast<Words *>(args[0].data)->at(args[1].as.integer).c_str());
    });
    kiln_define("plus.throw_up", "str|none", [](void *, const KilnValue *args, size_t) -> KilnValue {
        if (args[0].kind == KILN_NONE) throw 1;
        throw std::runtime_error(args[0].as.text);
    });
    return kiln_define("plus.keep", "any", [](void *, const KilnValue *args, size_t) {
        kept.value = kiln_retain(args[0]);
        return kiln_none();
    });
}

}  // namespace

KILN_EXTENSION("plus", init)
