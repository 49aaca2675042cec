// libtorch's NCCL header names these types and the plug-in uses none. The files of this folder
// stand in for the real headers, which come only with a gigabyte of libraries.
#pragma once

using cublasHandle_t = struct cublasContext*;
using cublasLtHandle_t = struct cublasLtContext*;
using cusparseHandle_t = struct cusparseContext*;
using cusolverDnHandle_t = struct cusolverDnContext*;
enum cublasStatus_t {};
enum cusparseStatus_t {};
enum cusolverStatus_t {};
