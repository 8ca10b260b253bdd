//! Help for devices that wrap another, as those of the soak test and of the benchmark do.

/// Inside `impl Device`, passes the named methods on to the device in `self.$field`.
#[macro_export]
macro_rules! forward {
    ($field:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.$field.$name($($argument),*)
        }
    )+};
}

/// Inside `impl Device`, passes on all methods that put no work on a stream, and `wait`.
#[macro_export]
macro_rules! forward_all_but_work {
    ($field:ident) => {
        $crate::forward! {
            $field:
            fn info() -> &$crate::DeviceInfo;
            fn create_stream(priority: i32) -> $crate::Result<$crate::OwnedStream>;
            fn create_event() -> $crate::Result<$crate::Event>;
            fn wait(stream: $crate::Stream, event: &$crate::Event, reach: $crate::Reach) -> $crate::Result<()>;
            fn capture_of(stream: $crate::Stream) -> $crate::Result<Option<u64>>;
            fn end_capture(stream: $crate::Stream) -> $crate::Result<Box<dyn $crate::Graph>>;
            fn compile(variant: $crate::Variant) -> $crate::Result<()>;
            fn check() -> $crate::Result<()>;
            fn reserve(sharing: $crate::Sharing) -> $crate::Result<std::sync::Arc<dyn $crate::AddressRange>>;
            fn finish_stream(stream: $crate::Stream) -> $crate::Result<()>;
            fn has_passed(event: &$crate::Event) -> $crate::Result<bool>;
            fn allocate_unzeroed(bytes: usize) -> $crate::Result<$crate::Memory>;
            fn allocate_host(bytes: usize) -> $crate::Result<(std::sync::Arc<$crate::Mapping>, $crate::Memory)>;
            fn open_side_channel() -> $crate::Result<Box<dyn $crate::SideChannel>>;
            fn finish_all() -> $crate::Result<()>;
            fn allocate(bytes: usize) -> $crate::Result<$crate::Memory>;
            fn allocate_shared(bytes: usize, sharing: $crate::Sharing) -> $crate::Result<($crate::Memory, $crate::Handle)>;
            fn import(bytes: usize, sharing: $crate::Sharing, handle: $crate::Handle) -> $crate::Result<$crate::Memory>;
            fn pin(mapping: std::sync::Arc<$crate::Mapping>) -> $crate::Result<$crate::Memory>;
            fn open_multicast(members: usize, bytes: usize, sharing: $crate::Sharing, theirs: Option<$crate::Handle>)
                -> $crate::Result<$crate::OpenMulticast>;
        }

        unsafe fn begin_capture(&self, stream: $crate::Stream) -> $crate::Result<()> {
            // SAFETY: the caller's promise is passed on.
            unsafe { self.$field.begin_capture(stream) }
        }
    };
}
