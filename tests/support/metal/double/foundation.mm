// The test double of the few Foundation classes that the host uses.
#include "double/objects.h"

extern "C" id runtime_create(Class type) __attribute__((ns_returns_retained));

NSUInteger NSPageSize(void) { return 16 << 10; } // as on Apple silicon

@implementation NSObject
+ (instancetype)new {
  return [(NSObject *)runtime_create(self) init];
}
- (instancetype)init {
  return self;
}
- (void)dealloc {
}
@end

@implementation NSString {
@public
  std::string text;
}
+ (instancetype)stringWithUTF8String:(const char *)text {
  return make_string(text);
}
- (NSString *)stringByAppendingString:(NSString *)other {
  return make_string(text + other->text);
}
- (const char *)UTF8String {
  return text.c_str();
}
@end

@implementation NSError {
@public
  std::string text;
  NSInteger code;
}
- (NSInteger)code {
  return code;
}
- (NSString *)localizedDescription {
  return make_string(text);
}
@end

@implementation NSArray {
@public
  id first;
}
- (id)firstObject {
  return first;
}
@end

NSString *make_string(const std::string &text) {
  NSString *string = [NSString new];
  string->text = text;
  return string;
}

NSError *make_error(const std::string &text, NSInteger code) {
  NSError *error = [NSError new];
  error->text = text;
  error->code = code;
  return error;
}

NSArray *make_array(id only_object_or_nil) {
  NSArray *array = [NSArray new];
  array->first = only_object_or_nil;
  return array;
}
