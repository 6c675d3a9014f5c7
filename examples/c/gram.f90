! A Gram matrix through the handle API, and again through the standard dsyrk. CMakeLists.txt builds it.
program gram
    use, intrinsic :: iso_c_binding
    use tilewright
    implicit none
    real(c_double), target :: a(2, 3) = reshape([1, 2, 3, 4, 5, 6], [2, 3]), c(2, 2) = 0, alpha = 1, beta = 0
    type(c_ptr), target :: handle

    if (tilewright_create_handle(c_loc(handle)) /= tilewright_status_success) error stop "no handle"
    if (tilewright_dsyrk(handle, tilewright_fill_lower, tilewright_operation_none, 2, 3, c_loc(alpha), c_loc(a), 2, &
                         c_loc(beta), c_loc(c), 2) /= tilewright_status_success) error stop "no product"
    if (tilewright_destroy_handle(handle) /= tilewright_status_success) error stop "no handle"
    print "(4i4)", nint(c)

    call dsyrk("U", "N", 2, 3, alpha, a, 2, beta, c, 2)
    print "(4i4)", nint(c)
end program
