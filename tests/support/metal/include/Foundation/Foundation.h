// A stand-in for the part of Foundation that the host uses.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __APPLE__
#include <Availability.h>
#else
#define __MAC_OS_X_VERSION_MAX_ALLOWED 150000
#endif

typedef long NSInteger;
typedef unsigned long NSUInteger;
typedef bool BOOL; // as on arm64

#define YES true
#define NO false
#define nil nullptr

extern "C" NSUInteger NSPageSize(void);

@protocol NSObject
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
}
+ (instancetype)new;
- (instancetype)init;
- (void)dealloc;
@end

@interface NSString : NSObject
+ (instancetype)stringWithUTF8String:(const char *)text;
- (NSString *)stringByAppendingString:(NSString *)other;
@property(readonly) const char *UTF8String __attribute__((objc_returns_inner_pointer));
@end

@interface NSError : NSObject
@property(readonly) NSString *localizedDescription;
@property(readonly) NSInteger code;
@end

@interface NSArray<__covariant ObjectType> : NSObject
@property(readonly) ObjectType firstObject;
@end
