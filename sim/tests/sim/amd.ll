define internal i32 @tid() alwaysinline {
  %r = call i32 @llvm.amdgcn.workitem.id.x()
  ret i32 %r
}
define internal i32 @bid() alwaysinline {
  %r = call i32 @llvm.amdgcn.workgroup.id.x()
  ret i32 %r
}
define internal void @barrier() alwaysinline convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret void
}
define internal i32 @shuffle(i32 %value, i32 %lane) alwaysinline convergent {
  %byte = shl i32 %lane, 2
  %r = call i32 @llvm.amdgcn.ds.bpermute(i32 %byte, i32 %value)
  ret i32 %r
}
