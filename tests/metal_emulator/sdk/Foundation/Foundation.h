#define nil ((void *)0)
#define YES __objc_yes
#define NO __objc_no

typedef _Bool BOOL;
typedef long NSInteger;
typedef unsigned long NSUInteger;

struct NSFastEnumerationState;

@protocol NSObject
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject>
+ (instancetype)new;
@end

@interface NSString : NSObject
+ (instancetype)stringWithUTF8String:(const char *)text;
@property(readonly) const char *UTF8String;
@end

@interface NSError : NSObject
@property(readonly) NSInteger code;
@property(readonly) NSString *localizedDescription;
@end

@interface NSArray<Element> : NSObject
- (NSUInteger)countByEnumeratingWithState:(struct NSFastEnumerationState *)state
                                  objects:(id __unsafe_unretained[])objects
                                    count:(NSUInteger)count;
@end

@interface NSMutableArray<Element> : NSArray <Element>
- (void)addObject:(Element)object;
- (void)removeAllObjects;
@end

@interface NSProcessInfo : NSObject
@property(class, readonly) NSProcessInfo *processInfo;
@property(readonly) NSString *operatingSystemVersionString;
@property(readonly) unsigned long long physicalMemory;
@end
