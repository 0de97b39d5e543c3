; The GPU kernels of the runtime's test plans. Each block has one thread, which does one element.
; KERNEL and BLOCK_ID stand for the vendor's calling convention and intrinsic.

define KERNEL void @add(ptr addrspace(1) %a, ptr addrspace(1) %b, ptr addrspace(1) %sum) {
  %i = call i32 @BLOCK_ID()
  %pa = getelementptr i32, ptr addrspace(1) %a, i32 %i
  %pb = getelementptr i32, ptr addrspace(1) %b, i32 %i
  %ps = getelementptr i32, ptr addrspace(1) %sum, i32 %i
  %x = load i32, ptr addrspace(1) %pa
  %y = load i32, ptr addrspace(1) %pb
  %s = add i32 %x, %y
  store i32 %s, ptr addrspace(1) %ps
  ret void
}

define KERNEL void @take(ptr addrspace(1) %table, ptr addrspace(1) %indices, ptr addrspace(1) %result, i64 %length,
                         ptr addrspace(1) %status, i64 %fault) {
  %i = call i32 @BLOCK_ID()
  %pi = getelementptr i32, ptr addrspace(1) %indices, i32 %i
  %narrow = load i32, ptr addrspace(1) %pi
  %index = zext i32 %narrow to i64
  %inside = icmp ult i64 %index, %length
  br i1 %inside, label %good, label %bad
good:
  %pt = getelementptr i32, ptr addrspace(1) %table, i64 %index
  %pr = getelementptr i32, ptr addrspace(1) %result, i32 %i
  %value = load i32, ptr addrspace(1) %pt
  store i32 %value, ptr addrspace(1) %pr
  ret void
bad:
  %code = trunc i64 %fault to i32
  store volatile i32 %code, ptr addrspace(1) %status
  ret void
}
