// A minimal Objective-C runtime for the host and the double: classes, messages and ARC.
//
// Debian 12's runtime has no ARC. This one also counts objects and detects a missing pool.
// The layouts and entry points are what Clang emits for -fobjc-runtime=objfw.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>
#include <new>
#include <vector>

#include "double/control.h"

namespace {

struct Class;

struct Object {
  Class *isa;
};

struct Selector {
  const char *name, *types;
};

using Function = Object *(*)(Object *self, const Selector *selector);

struct Method {
  const char *name, *types;
  Function function;
};

struct Methods {
  Methods *next;
  int count;
  Method items[];
};

struct Class : Object {
  union {
    const char *parent_name; // as compiled
    Class *parent;           // once linked
  };
  const char *name;
  long version, flags;
  long size; // as compiled, the negated size of the class's own variables
  const int *variable_count;
  Methods *methods;
  void *unused[6];
  int **variable_offsets; // as compiled, relative to the end of the parent's variables
};

struct Module {
  long version, size;
  const char *name;
  struct Symbols {
    long selector_count;
    Selector *selectors;
    unsigned short class_count, category_count;
    Class *classes[];
  } *symbols;
};

// The header that is stored directly before each object.
struct alignas(16) Header {
  std::atomic<long> references{1};
};

Header *header_of(Object *object) { return reinterpret_cast<Header *>(object) - 1; }

std::vector<Class *> &classes() {
  static auto &all = *new std::vector<Class *>;
  return all;
}

// Links the classes that inherit from `parent`, recursively.
void link_children(Class *parent, std::vector<Class *> &waiting) {
  for (Class *&entry : waiting) {
    Class *child = entry;
    if (!child || strcmp(child->parent_name ? child->parent_name : "", parent ? parent->name : ""))
      continue;
    entry = nullptr;
    const long inherited = parent ? parent->size : 0;
    child->parent = parent;
    child->isa->parent = parent ? parent->isa : nullptr;
    child->size = inherited - child->size;
    for (int i = 0; child->variable_count && i < *child->variable_count; i++)
      *child->variable_offsets[i] += int(inherited);
    link_children(child, waiting);
  }
}

Function own_method(const Class *type, const char *name) {
  for (int i = 0; type->methods && i < type->methods->count; i++)
    if (strcmp(type->methods->items[i].name, name) == 0)
      return type->methods->items[i].function;
  return nullptr;
}

Function find_method(const Class *type, const Selector *selector) {
  [[maybe_unused]] static const bool is_linked = (link_children(nullptr, classes()), true);
  for (const Class *owner = type; owner; owner = owner->parent)
    if (Function function = own_method(owner, selector->name))
      return function;
  fprintf(stderr, "%s does not recognize the selector %s\n", type->name, selector->name);
  abort();
}

// Runs the compiler-generated constructor or destructor of the object's instance variables.
void call_each(Object *object, const char *name) {
  for (const Class *type = object->isa; type; type = type->parent)
    if (Function function = own_method(type, name))
      function(object, nullptr);
}

thread_local std::vector<std::vector<Object *>> pools;

} // namespace

extern "C" {

void __objc_exec_class(Module *module) {
  for (int i = 0; i < module->symbols->class_count; i++)
    classes().push_back(module->symbols->classes[i]);
}

Function objc_msg_lookup(Object *receiver, const Selector *selector) {
  if (!receiver)
    return [](Object *, const Selector *) -> Object * { return nullptr; };
  return find_method(receiver->isa, selector);
}

struct Super {
  Object *receiver;
  Class *parent;
};

Function objc_msg_lookup_super(const Super *super, const Selector *selector) {
  return find_method(super->parent, selector);
}

Object *runtime_create(Class *type) {
  Header *header = new (calloc(1, sizeof(Header) + size_t(type->size))) Header;
  Object *object = new (header + 1) Object{type};
  call_each(object, ".cxx_construct");
  control::count("live_objects");
  return object;
}

Object *objc_retain(Object *object) {
  if (object)
    header_of(object)->references++;
  return object;
}

void objc_release(Object *object) {
  if (!object || --header_of(object)->references != 0)
    return;
  const Selector dealloc{"dealloc", nullptr};
  find_method(object->isa, &dealloc)(object, &dealloc);
  call_each(object, ".cxx_destruct");
  free(header_of(object));
  control::count("live_objects", -1);
}

Object *objc_autorelease(Object *object) {
  if (object && pools.empty())
    control::violate(std::string(object->isa->name) + " was autoreleased outside a pool");
  else if (object)
    pools.back().push_back(object);
  return object;
}

void *objc_autoreleasePoolPush() {
  pools.emplace_back();
  return nullptr;
}

void objc_autoreleasePoolPop(void *) {
  while (!pools.back().empty()) {
    Object *object = pools.back().back();
    pools.back().pop_back();
    objc_release(object);
  }
  pools.pop_back();
}

void objc_storeStrong(Object **place, Object *object) {
  Object *old = *place;
  *place = objc_retain(object);
  objc_release(old);
}

// Apple's runtime may bypass the pool for a returned object. Ours never does, which is stricter.
Object *objc_autoreleaseReturnValue(Object *object) { return objc_autorelease(object); }
Object *objc_retainAutoreleasedReturnValue(Object *object) { return objc_retain(object); }
Object *objc_retainAutorelease(Object *object) { return objc_autorelease(objc_retain(object)); }
Object *objc_retainAutoreleaseReturnValue(Object *object) { return objc_retainAutorelease(object); }

} // extern "C"
