//! Device memory with known contents.

use std::sync::Arc;

use te_overlap_device::{Address, Device, Memory, Stream};

pub struct Buffer {
    device: Arc<dyn Device>,
    memory: Memory,
    bytes: usize,
}

impl Buffer {
    pub fn new(device: &Arc<dyn Device>, contents: &[u8]) -> Self {
        let buffer = Self {
            device: device.clone(),
            memory: device.allocate(contents.len()).unwrap(),
            bytes: contents.len(),
        };
        buffer.transfer(buffer.address(), contents.as_ptr() as Address);
        buffer
    }

    pub fn of_f32(device: &Arc<dyn Device>, values: &[f32]) -> Self {
        let bytes: Vec<_> = values
            .iter()
            .flat_map(|value| value.to_ne_bytes())
            .collect();
        Self::new(device, &bytes)
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    /// Waits for the device first.
    pub fn read(&self) -> Vec<u8> {
        let mut contents = vec![0; self.bytes];
        self.transfer(contents.as_mut_ptr() as Address, self.address());
        contents
    }

    pub fn read_f32(&self) -> Vec<f32> {
        let bytes = self.read();
        let words = bytes.as_chunks().0.iter();
        words.map(|&word| f32::from_ne_bytes(word)).collect()
    }

    fn transfer(&self, to: Address, from: Address) {
        self.device.finish_all().unwrap();
        // SAFETY: one side is the buffer, and the other the caller's slice of its size.
        unsafe { self.device.copy(to, from, self.bytes, Stream::NULL) }.unwrap();
        self.device.finish_all().unwrap();
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = self.device.finish_all();
    }
}
