cpdef object active_trace()
